"""The pointwise operators and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


@operator()
def pointwise_forward(
    input: Tensor, bias: Tensor | None, residual: Tensor | None, seed: Tensor | None, activation: str, p: float
) -> Tensor:
    dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    return input.new_empty(size=input.shape, dtype=dtype)


@operator()
def pointwise_backward(
    grad_out: Tensor,
    *,
    input: Tensor | None = None,
    bias: Tensor | None = None,
    seed: Tensor | None = None,
    activation: str = "identity",
    p: float = 0.0,
    input_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input and the bias, and the forward result again: each if it is given a dtype."""
    return (
        allocate_like(grad_out, input_dtype),
        allocate_like(grad_out, bias_dtype, grad_out.shape[-1:]),
        allocate_like(grad_out, out_dtype),
    )


class Pointwise(Function):
    """`residual + dropout(activation(input + bias))`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        seed: Tensor | None,
        activation: str,
        p: float,
    ) -> Tensor:
        ctx.save_for_backward(None if activation == "identity" else input, bias, seed)
        ctx.activation, ctx.p, ctx.input_dtype = activation, p, input.dtype
        return pointwise_forward(input, bias, residual, seed, activation, p)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("activation and dropout")
        input, bias, seed = ctx.saved_tensors
        needs_input, needs_bias, needs_residual = ctx.needs_input_grad[:3]
        unchanged = input is None and seed is None and ctx.input_dtype == grad_out.dtype
        input_dtype = ctx.input_dtype if needs_input and not unchanged else None
        bias_dtype = dtype_of(bias) if needs_bias else None
        grad_input = grad_bias = None
        if input_dtype is not None or bias_dtype is not None:
            grad_input, grad_bias, _ = pointwise_backward(
                grad_out, input=input, bias=bias, seed=seed, activation=ctx.activation, p=ctx.p,
                input_dtype=input_dtype, bias_dtype=bias_dtype,
            )  # fmt: skip
        if needs_input and unchanged:
            grad_input = grad_out
        return grad_input, grad_bias, grad_out if needs_residual else None, None, None, None
