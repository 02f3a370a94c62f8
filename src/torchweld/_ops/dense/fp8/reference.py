"""The operators in plain torch. They choose the same scales as the kernels, and round in the same way."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.random import drop
from torchweld._core.versions import constant_under_compile
from torchweld._ops.dense.fp8 import formats
from torchweld._ops.dense.fp8.formats import GRADIENTS, LARGEST, VALUES, matrix_scale
from torchweld._ops.dense.gated.reference import gated as gate
from torchweld._ops.norm.layer_norm.reference import add

_Gradient = tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]


@constant_under_compile
def _range_of_maxima(dtype: torch.dtype) -> tuple[float, float]:
    """torch.compile 2.11 fails on a global float that two autograd Functions read."""
    return formats.SMALLEST_MAXIMUM, LARGEST[dtype]


def _row_scales(values: Tensor, dtype: torch.dtype) -> Tensor:
    smallest, largest = _range_of_maxima(dtype)
    return values.abs().amax(1).clamp(min=smallest) * (1 / largest)


def _rounded(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    _, largest = _range_of_maxima(dtype)
    return (values * scale.reciprocal()).clamp(-largest, largest).to(dtype)


def as_if_in_fp8(values: Tensor, dtype: torch.dtype, by_rows: bool = False) -> Tensor:
    """The values that an fp32 matrix stands for once it is in FP8, with a scale for each row or one for all."""
    scale = _row_scales(values, dtype)
    scale = scale[:, None] if by_rows else matrix_scale(scale)
    return _rounded(values, scale, dtype).float() * scale


def _by_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = _row_scales(values, VALUES)
    return _rounded(values, scales[:, None], VALUES).contiguous(), scales


def _by_columns(values: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    padding = formats.padded(values.shape[0]) - values.shape[0]
    return _rounded(F.pad(values.t(), (0, padding)), scale, dtype).contiguous()


def _activated(hidden: Tensor, seed: Tensor | None, activation: str, gated: bool, p: float) -> Tensor:
    if gated:
        return gate(hidden, None, seed, activation, p)
    values = ACTIVATIONS[activation](hidden)
    return values if seed is None else drop(values, seed, p, hidden.shape[1])


def _gain(weight: Tensor | None, unit_offset: bool) -> Tensor | float:
    return 1.0 if weight is None else weight.float() + float(unit_offset)


def _x_hat(values: Tensor, statistics: Tensor) -> Tensor:
    return (values.float() - statistics[:, :1]) * statistics[:, 1:]


def _normalized(
    values: Tensor, statistics: Tensor, weight: Tensor | None, bias: Tensor | None, unit_offset: bool
) -> Tensor:
    return _x_hat(values, statistics) * _gain(weight, unit_offset) + (0.0 if bias is None else bias.float())


def _gradient(grad: Tensor, scale: Tensor, by_rows: bool, by_columns: bool, sums: bool) -> _Gradient:
    return (
        _rounded(grad, scale, GRADIENTS).contiguous() if by_rows else None,
        _by_columns(grad, scale, GRADIENTS) if by_columns else None,
        scale[None],
        grad.sum(0) if sums else None,
    )


def fp8_rows(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return _by_rows(torch.cat(list(parts)).float())


def fp8_activation_rows(
    hidden: Tensor, seed: Tensor | None, activation: str, gated: bool, p: float
) -> tuple[Tensor, Tensor]:
    return _by_rows(_activated(hidden.float(), seed, activation, gated, p))


def fp8_norm_rows(
    input: Tensor,
    *,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    center: bool,
    p: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    total = None
    if residual is not None:
        dtype = torch.promote_types(input.dtype, residual.dtype)
        input = total = add(input, input_bias, residual, seed, p, input.shape[1], dtype)
    values = input.float()
    mean = values.mean(1, keepdim=True) if center else torch.zeros_like(values[:, :1])
    statistics = torch.cat([mean, torch.rsqrt((values - mean).square().mean(1, keepdim=True) + eps)], 1)
    return *_by_rows(_normalized(values, statistics, weight, bias, unit_offset)), total, statistics


def fp8_columns(
    parts: Sequence[Tensor],
    scale: Tensor,
    *,
    statistics: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    unit_offset: bool = False,
) -> Tensor:
    values = torch.cat(list(parts)).float()
    if statistics is not None:
        values = _normalized(values, statistics, weight, bias, unit_offset)
    return _by_columns(values, scale, VALUES)


def fp8_gradient(parts: Sequence[Tensor], by_rows: bool, by_columns: bool, sums: bool) -> _Gradient:
    grad = torch.cat(list(parts), 1).float()
    return _gradient(grad, matrix_scale(_row_scales(grad, GRADIENTS)), by_rows, by_columns, sums)


def fp8_activation_gradient(
    grad_out: Tensor,
    hidden: Tensor,
    *,
    seed: Tensor | None,
    result_scale: Tensor | None,
    activation: str,
    p: float,
    by_rows: bool,
    by_columns: bool,
    sums: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    gated, step = hidden.shape[1] > grad_out.shape[1], formats.sample_step(hidden.numel())
    result, differentiate = torch.func.vjp(lambda x: _activated(x, seed, activation, gated, p), hidden.float())[:2]
    (grad,) = differentiate(grad_out.float())
    scales = _row_scales(grad, GRADIENTS)
    scale = (
        matrix_scale(scales) if step == 1 else torch.maximum(scales.amax(), scales[::step].amax() * formats.HEADROOM)
    )
    columns = None if result_scale is None else _by_columns(result, result_scale, VALUES)
    return *_gradient(grad, scale, by_rows, by_columns, sums), columns


def norm_backward(
    grad_out: Tensor,
    saved: Tensor,
    statistics: Tensor,
    *,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    seed: Tensor | None,
    dims: int,
    center: bool,
    p: float,
    unit_offset: bool,
    **dtypes: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    """The norms' own operator. Their reference leaves backward to autograd, which cannot follow a value through FP8."""
    x_hat, grad_out = _x_hat(saved, statistics), grad_out.float()
    weighted = grad_out * _gain(weight, unit_offset)
    grad = weighted - x_hat * (weighted * x_hat).mean(1, keepdim=True)
    grad = (grad - weighted.mean(1, keepdim=True) if center else grad) * statistics[:, 1:]
    grad = grad if grad_sum is None else grad + grad_sum
    branch = grad if seed is None else drop(grad, seed, p, grad.shape[1])
    grads = {"input": branch, "input_bias": branch.sum(0), "residual": grad}
    grads |= {"weight": (grad_out * x_hat).sum(0), "bias": grad_out.sum(0)}
    wanted = {name: dtypes[f"{name}_dtype"] for name in grads}
    return tuple(None if wanted[name] is None else grad.to(wanted[name]) for name, grad in grads.items())
