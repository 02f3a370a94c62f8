"""A norm's two passes outside autograd, with the statistics that Apex's extensions hand from one to the other."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._interop import (
    check_float,
    check_operand,
    dtype_of,
    norm_backward,
    norm_forward,
    reference_norm,
    refuse_double_backward,
    unaliased,
    upcast,
    use_kernels,
)

Shape = int | Sequence[int]
Gradients = tuple[Tensor, Tensor | None, Tensor | None]


def features_of(shape: Shape) -> tuple[int, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (int(shape),)


def output_dtype(input: Tensor, weight: Tensor | None, mixed: bool) -> torch.dtype:
    """An fp32 input with 16-bit weights, which Apex refuses, is on its way to a 16-bit layer. T5 relies on that."""
    if weight is not None and (mixed or (weight.element_size() == 2 and input.dtype == torch.float32)):
        return weight.dtype
    return input.dtype


def _checked(input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    features = features_of(shape)
    check_float("input", input)
    if not features or input.shape[-len(features) :] != features:
        raise ValueError(f"input must end in normalized_shape {features}, got shape {tuple(input.shape)}")
    check_operand("weight", weight, features, input)
    check_operand("bias", bias, features, input)
    return features


@torch.no_grad()
def forward(
    input: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, mixed: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each row's mean and inverse deviation as `[rows, 2]`."""
    dims, dtype, eps = len(_checked(input, shape, weight, bias)), output_dtype(input, weight, mixed), float(eps)
    if use_kernels(input) and dtype != torch.float64:
        out, _, statistics, _ = norm_forward(
            input, weight=weight, bias=bias, dims=dims, eps=eps, center=center, out_dtype=dtype
        )
        return out, statistics.view(-1, 2)
    rows = upcast(input).reshape(math.prod(input.shape[:-dims]), math.prod(input.shape[-dims:]))
    mean = rows.mean(1) if center else rows.new_zeros(len(rows))
    scale = ((rows - mean[:, None]).square().mean(1) + eps).rsqrt()
    return unaliased(reference_norm(input, weight, bias, dims, eps, center, dtype)), torch.stack([mean, scale], 1)


def apart(out: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean, scale = statistics.t().contiguous()
    return out, mean, scale


def together(mean: Tensor | None, scale: Tensor) -> Tensor:
    """Backward from the output needs no mean, nor does RMS norm's."""
    return torch.stack([(scale if mean is None else mean).flatten(), scale.flatten()], 1)


@torch.no_grad()
def backward(
    grad: Tensor,
    statistics: Tensor,
    saved: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    center: bool,
    from_output: bool,
    input_dtype: torch.dtype | None = None,
) -> Gradients:
    features, dtype = _checked(saved, shape, weight, bias), input_dtype or saved.dtype
    rows, width = math.prod(saved.shape[: -len(features)]), math.prod(features)
    check_operand("the gradient", grad, saved.shape, saved)
    check_operand("the statistics", statistics, (rows, 2), saved)
    if use_kernels(saved) and dtype != torch.float64:
        grads: Any = norm_backward(
            grad, saved, statistics.float(), weight=weight, bias=bias if from_output else None,
            dims=len(features), center=center, saved_is_output=bool(from_output),
            input_dtype=dtype, weight_dtype=dtype_of(weight), bias_dtype=dtype_of(bias),
        )  # fmt: skip
        return grads[0], grads[3], grads[4]
    slope, unit, (mean, scale) = upcast(grad).reshape(rows, width), upcast(saved).reshape(rows, width), statistics.T
    gain = unit.new_ones(width) if weight is None else upcast(weight).flatten()
    if from_output:
        unit = ((unit if bias is None else unit - bias.flatten()) / gain).where(gain != 0, 0.0)
    else:
        unit = (unit - mean[:, None] if center else unit) * scale[:, None]
    grad_weight = None if weight is None else (slope * unit).sum(0).view(features).to(weight.dtype)
    grad_bias = None if bias is None else slope.sum(0).view(features).to(bias.dtype)
    slope = slope * gain
    along = unit * (slope * unit).mean(1, keepdim=True) + (slope.mean(1, keepdim=True) if center else 0.0)
    return ((slope - along) * scale[:, None]).view(saved.shape).to(dtype), grad_weight, grad_bias


class NormFunction(torch.autograd.Function):
    """A subclass gives `forward` its signature, which callers inspect. The tensors come first in all of them."""

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("norm")
        saved, statistics, weight, bias = ctx.saved_tensors
        shape, *form = ctx.form
        return *backward(grad_output, statistics, saved, shape, weight, bias, *form), None, None, None


def forward_and_save(
    ctx: Any,
    tensors: tuple[Tensor, Tensor | None, Tensor | None],
    shape: Shape,
    eps: float,
    memory_efficient: bool,
    center: bool,
    mixed: bool = False,
) -> Tensor:
    input, weight, bias = tensors
    out, statistics = forward(input, shape, weight, bias, eps, center, mixed)
    ctx.save_for_backward(out if memory_efficient else input, statistics, weight, bias)
    ctx.form = shape, center, memory_efficient, input.dtype
    return out
