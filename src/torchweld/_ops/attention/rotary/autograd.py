"""The rotary operator and its Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.attention.rotary.reference import Pairing, quarter_turn


@operator()
def rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    reads_interleaved: bool,
    writes_interleaved: bool,
    by_pair: bool,
    *,
    dtype: torch.dtype,
    transposed: bool,
) -> Tensor:
    """The output keeps the input's order in memory, so attention gets the layout that it would without us."""
    out = torch.empty_like(input, dtype=dtype)
    return out if out.stride(-1) == 1 else input.new_empty(input.shape, dtype=dtype)


class Rotary(Function):
    """Only tables with a column for each channel may require a gradient, and only if the pairs stay in place."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing, dtype: torch.dtype) -> Tensor:
        learned = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
        ctx.save_for_backward(input if learned else None, cos, sin)
        ctx.pairing, ctx.input_dtype = pairing, input.dtype
        return rotate(input, cos, sin, *pairing, dtype=dtype, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("rotary")
        input, cos, sin = ctx.saved_tensors
        (reads, writes, by_pair), grad_input = ctx.pairing, None
        if ctx.needs_input_grad[0]:
            grad_input = rotate(grad_out, cos, sin, writes, reads, by_pair, dtype=ctx.input_dtype, transposed=True)
        if input is None:
            return grad_input, None, None, None, None
        x, grad = (tensor[..., : cos.shape[-1]].float() for tensor in (input, grad_out))
        return grad_input, grad * x, grad * quarter_turn(x, reads), None, None
