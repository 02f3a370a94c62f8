"""The rotary operator and its Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.attention.rotary.reference import quarter_turn


@operator()
def rotate(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool) -> Tensor:
    """The output keeps the input's order in memory, so attention gets the layout that it would without us."""
    out = torch.empty_like(input)
    return out if out.stride(-1) == 1 else input.new_empty(input.shape)


class Rotary(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        learned = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
        ctx.save_for_backward(input if learned else None, cos, sin)
        ctx.interleaved = interleaved
        return rotate(input, cos, sin, interleaved, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("rotary")
        input, cos, sin = ctx.saved_tensors
        grad_input = rotate(grad_out, cos, sin, ctx.interleaved, transposed=True) if ctx.needs_input_grad[0] else None
        if input is None:
            return grad_input, None, None, None
        x, grad = (tensor[..., : cos.shape[-1]].float() for tensor in (input, grad_out))
        return grad_input, grad * x, grad * quarter_turn(x, ctx.interleaved), None
