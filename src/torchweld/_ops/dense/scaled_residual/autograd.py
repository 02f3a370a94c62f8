"""The operators of the scaled residual sum, and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


@operator()
def scaled_residual_forward(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    seed: Tensor | None,
    factor: float,
    p: float,
    dtype: torch.dtype,
) -> Tensor:
    return input.new_empty(size=input.shape, dtype=dtype)


@operator()
def scaled_residual_backward(
    grad_out: Tensor,
    *,
    input: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    seed: Tensor | None,
    factor: float,
    p: float,
    input_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    gain_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradient of each argument that is given a dtype. Only the gain's needs the input."""
    features = grad_out.shape[-1:]
    return (
        allocate_like(grad_out, input_dtype),
        allocate_like(grad_out, bias_dtype, features),
        allocate_like(grad_out, gain_dtype, features),
    )


class ScaledResidual(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor,
        bias: Tensor | None,
        gain: Tensor | None,
        sample_scale: Tensor | None,
        seed: Tensor | None,
        factor: float,
        p: float,
        dtype: torch.dtype,
    ) -> Tensor:
        kept = (input, bias) if ctx.needs_input_grad[3] else (None, None)
        ctx.save_for_backward(*kept, gain, sample_scale, seed)
        ctx.factor, ctx.p, ctx.dtypes = factor, p, (input.dtype, dtype_of(bias), dtype_of(gain))
        return scaled_residual_forward(input, residual, bias, gain, sample_scale, seed, factor, p, dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("layer scale and drop path")
        input, bias, gain, sample_scale, seed = ctx.saved_tensors
        needs_input, needs_residual, needs_bias, needs_gain = ctx.needs_input_grad[:4]
        grad_input = grad_bias = grad_gain = None
        if needs_input or needs_bias or needs_gain:
            grad_input, grad_bias, grad_gain = scaled_residual_backward(
                grad_out, input=input, bias=bias, gain=gain, sample_scale=sample_scale, seed=seed, factor=ctx.factor,
                p=ctx.p, input_dtype=ctx.dtypes[0] if needs_input else None,
                bias_dtype=ctx.dtypes[1] if needs_bias else None, gain_dtype=ctx.dtypes[2] if needs_gain else None,
            )  # fmt: skip
        return grad_input, grad_out if needs_residual else None, grad_bias, grad_gain, None, None, None, None, None
