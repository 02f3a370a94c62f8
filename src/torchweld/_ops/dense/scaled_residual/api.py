"""The scaled residual sum: checks and function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES, use_kernels
from torchweld._core.checks import check_float, check_operand
from torchweld._core.library import distinct
from torchweld._core.random import draw_seed
from torchweld._ops.dense.scaled_residual import reference
from torchweld._ops.dense.scaled_residual.autograd import ScaledResidual


def scaled_residual(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    factor: float,
    p: float,
    dtype: torch.dtype,
) -> Tensor:
    """`residual + factor * sample_scale * gain * dropout(input + bias)`, contiguous and in `dtype`.

    Args:
        input: `[samples, ..., features]`.
        bias: `[features]`.
        gain: `[features]`.
        sample_scale: `[samples]`, or one value for all. It gets no gradient.
    """
    check_float("input", input)
    if input.dim() < 2:
        raise ValueError(f"input must be [samples, ..., features], got shape {tuple(input.shape)}")
    check_operand("residual", residual, input.shape, input)
    check_operand("bias", bias, input.shape[-1:], input)
    check_operand("gain", gain, input.shape[-1:], input)
    if sample_scale is not None and sample_scale.shape != (1,):
        check_operand("sample_scale", sample_scale, input.shape[:1], input)
    seed = draw_seed(input.device) if p else None
    run: Any = ScaledResidual.apply if use_kernels(input) and dtype in KERNEL_DTYPES else reference.scaled_residual
    return run(*distinct(input, residual, bias, gain), sample_scale, seed, factor * 1.0, p, dtype)
