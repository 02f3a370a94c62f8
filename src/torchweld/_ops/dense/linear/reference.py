"""The dense ops in plain torch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.products import add_product_, as_matrix
from torchweld._ops.dense.gated.reference import gated
from torchweld._ops.dense.pointwise.reference import pointwise


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, weight.to(input.dtype), None if bias is None else bias.to(input.dtype))


class _Divert(torch.autograd.Function):
    """Passes a product's result on, and in backward adds its weight's gradient to `main_grad`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, input: Tensor, weight: Tensor, main_grad: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        ctx.main_grad = main_grad
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[2]:
            add_product_(ctx.main_grad, as_matrix(grad_out.detach()).t(), as_matrix(ctx.saved_tensors[0].detach()))
        return grad_out, None, None, None


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, relu: bool, main_grad: Tensor | None
) -> Tensor:
    input = input.to(dtype)
    if main_grad is None:
        out = _linear(input, weight, bias)
    else:
        out = _Divert.apply(_linear(input, weight.detach(), bias), input, weight, main_grad)
    return out.relu() if relu else out


def split_heads(packed: Tensor, parts: int, heads: int) -> tuple[Tensor, ...]:
    return packed.unflatten(-1, (parts, heads, packed.shape[-1] // (parts * heads))).unbind(-3)


def project_heads(input: Tensor, weight: Tensor, bias: Tensor | None, parts: int, heads: int) -> tuple[Tensor, ...]:
    return split_heads(_linear(input, weight, bias), parts, heads)


class Activation(NamedTuple):
    """What comes before the product in `activate_linear`.

    Attributes:
        recompute: Its result is not kept, and backward writes it again in the pass that it makes anyway.
        gated: It multiplies `up`, or with no `up` the input's second half.
        operand: The weight, already in the input's dtype.
    """

    name: str
    p: float
    recompute: bool
    gated: bool
    operand: Tensor | None = None


def activate_linear(
    input: Tensor,
    input_bias: Tensor | None,
    up: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    form: Activation,
) -> Tensor:
    if form.gated:
        return _linear(gated(input, up, seed, form.name, form.p), weight, bias)
    return _linear(pointwise(input, input_bias, None, seed, form.name, form.p), weight, bias)
