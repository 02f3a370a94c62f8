"""Activations, dropout and residual sums. A bias or a gain runs along the last dimension."""

import torch
from torch import Tensor

from torchweld._accelerate.steps.layout import laid_out_as
from torchweld._accelerate.steps.marks import token_wise
from torchweld._core.backend import use_kernels
from torchweld._core.precision import cast
from torchweld._core.random import draw_seed
from torchweld._ops.dense.gated import reference as gated_reference
from torchweld._ops.dense.gated.autograd import Gated
from torchweld._ops.dense.pointwise import reference
from torchweld._ops.dense.pointwise.autograd import Pointwise
from torchweld._ops.dense.scaled_residual.api import scaled_residual


def widened(input: Tensor, out_dtype: torch.dtype) -> Tensor:
    """The kernels write their input's dtype, and a model that asks for a wider one may need its range."""
    return input if input.dtype == out_dtype else cast(input, torch.promote_types(input.dtype, out_dtype))


@token_wise("input")
def activate(
    input: Tensor, activation: str, out_dtype: torch.dtype, bias: Tensor | None = None, p: float = 0.0
) -> Tensor:
    """`dropout(activation(input + bias))`."""
    seed = draw_seed(input.device) if p else None
    run = Pointwise.apply if use_kernels(input) else reference.pointwise
    return laid_out_as(input, cast(run(widened(input, out_dtype), bias, None, seed, activation, p), out_dtype))


@token_wise("input", "up")
def gate(input: Tensor, up: Tensor | None, activation: str, out_dtype: torch.dtype, p: float = 0.0) -> Tensor:
    """`dropout(activation(input) * up)`. With no `up`, it is the input's second half."""
    seed = draw_seed(input.device) if p else None
    run = Gated.apply if use_kernels(input) else gated_reference.gated
    wide = widened(input, out_dtype)
    return cast(run(wide, cast(up, wide.dtype), seed, activation, p), out_dtype)


@token_wise("input", "residual")
def add_residual(
    input: Tensor,
    residual: Tensor,
    residual_first: bool,
    bias: Tensor | None = None,
    p: float = 0.0,
    gain: Tensor | None = None,
    sample_scale: Tensor | None = None,
    factor: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + factor * sample_scale * gain * dropout(input + bias)`, laid out as the model's first operand is.

    Only a scaled sum has a `dtype`.
    """
    if dtype is not None:
        out = scaled_residual(input, residual, bias, gain, sample_scale, factor, p, dtype)
    else:
        run = Pointwise.apply if use_kernels(input) else reference.pointwise
        out = run(input, bias, residual, draw_seed(input.device) if p else None, "identity", p)
    return laid_out_as(residual if residual_first else input, out)
