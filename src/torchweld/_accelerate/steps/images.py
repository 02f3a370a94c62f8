"""Batch norm, group norm, per-channel maps, convolutions and pooling, with the sum and the activation after them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._accelerate.steps.linear import linear
from torchweld._core.activations import ACTIVATIONS
from torchweld._ops.conv.depthwise.api import depthwise_conv2d
from torchweld._ops.conv.max_pool import api as pooling
from torchweld._ops.conv.max_pool.reference import Window
from torchweld._ops.norm.channel_norm import api
from torchweld._ops.norm.channel_norm.autograd import Form, gapless


def _is_channels_last(input: Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return input.dim() in formats and input.is_contiguous(memory_format=formats[input.dim()])


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    arguments = input, running_mean, running_var, weight, bias, training, momentum, eps
    if input.is_contiguous() or _is_channels_last(input):
        return api.batch_norm(*arguments, residual=residual, activation=activation)
    # For any other input, the strides of torch's result depend on the library that it picks.
    out = F.batch_norm(*arguments)
    return ACTIVATIONS[activation](out if residual is None else out + residual)


@functools.cache
def _torch_keeps_channels_last(device: torch.device) -> bool:
    """Whether torch's group norm does, which depends on the device and the version."""
    with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
        image = torch.ones(2, 2, 2, 2, device=device).movedim(-1, 1)
        return not F.group_norm(image, 1).is_contiguous()


def group_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    activation: str = "identity",
    any_layout: bool = False,
) -> Tensor:
    """With `any_layout`, only convolutions take the result, and theirs is channels-last in any case."""
    if not input.is_contiguous() and not (
        _is_channels_last(input) and (any_layout or _torch_keeps_channels_last(input.device))
    ):
        input = input.contiguous()
    return api.group_norm(input, groups, weight, bias, eps, activation=activation, out_dtype=out_dtype)


def channel_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """A convolution's bias, or with statistics a frozen batch norm."""
    statistics = (None, None) if mean is None or variance is None else (mean[None], variance[None])
    return api.affine(gapless(input), residual, weight, bias, *statistics, form=Form(eps, activation, out_dtype, False))


def depthwise(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, dtype: torch.dtype, passthrough: bool = False
) -> tuple[Tensor, Tensor]:
    """The result, and the input or with `passthrough` a view of it."""
    if passthrough:
        return depthwise_conv2d(input, weight, bias, padding, dtype, passthrough=True)
    return depthwise_conv2d(input, weight, bias, padding, dtype), input


def patch_embedding(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, channels_last: bool
) -> Tensor:
    """A convolution whose windows tile the image, as one product over its patches."""
    channels = weight.dim() - 1
    for dim, size in enumerate(weight.shape[2:], 2):
        count = input.shape[2 * dim - 2] // size
        input = input.narrow(2 * dim - 2, 0, count * size).unflatten(2 * dim - 2, (count, size))
    # From [batch, channels, rows, window's rows, …] to [batch, rows, …, channels, window's rows, …].
    patches = input.permute(0, *range(2, input.dim(), 2), *range(1, input.dim(), 2))
    patches = patches.to(dtype, memory_format=torch.contiguous_format).flatten(channels)
    out = linear(patches, weight.flatten(1), bias, dtype).movedim(-1, 1)
    return out if channels_last else out.contiguous()


def max_pool(input: Tensor, window: tuple[int, ...]) -> Tensor:
    pool = Window(*window)
    if _is_channels_last(input) and not input.is_contiguous() and pooling.covers(input, pool):
        return pooling.max_pool(input, pool)
    return F.max_pool2d(input, window[:2], window[2:4], window[4:])
