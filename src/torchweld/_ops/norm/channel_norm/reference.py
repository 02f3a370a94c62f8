"""Norms over channels in plain torch."""

import math

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.precision import upcast


def _grouped(input: Tensor, groups: int) -> Tensor:
    return upcast(input).reshape(len(input), groups, math.prod(input.shape[1:]) // groups)


def moments(input: Tensor, groups: int, per_sample: bool) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each group, as `[samples or 1, groups]`."""
    values, axes = _grouped(input, groups), (2,) if per_sample else (0, 2)
    mean = values.mean(axes, keepdim=True)
    return mean[..., 0], (values - mean).square().mean(axes, keepdim=True)[..., 0]


@torch.no_grad()
def track(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, momentum: float, count: int
) -> None:
    for running, value in ((running_mean, mean[0]), (running_var, variance[0] * (count / (count - 1)))):
        running.copy_((1 - momentum) * upcast(running) + momentum * value)


def apply(
    input: Tensor,
    residual: Tensor | None,
    keep: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    activation: str,
    out_dtype: torch.dtype,
) -> Tensor:
    per_channel = (-1, *[1] * (input.dim() - 2))
    values = upcast(input)
    if mean is not None and variance is not None:
        # One value per channel, so that the result keeps the input's layout.
        shape, repeats = (len(mean), input.shape[1], *per_channel[1:]), input.shape[1] // mean.shape[1]
        mean, variance = (upcast(moment).repeat_interleave(repeats, 1).view(shape) for moment in (mean, variance))
        values = (values - mean) / (variance + eps).sqrt()
    if weight is not None:
        values = values * weight.reshape(per_channel)
    if bias is not None:
        values = values + bias.reshape(per_channel)
    if residual is not None:
        values = values + residual
    if keep is not None:
        values = values.clone().masked_fill_(keep == 0, 0.0)  # `where` would take the mask's layout.
    return ACTIVATIONS[activation](values).to(out_dtype)
