"""Convolution + scale + bias + residual + mask + ReLU: checks, functions and modules."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_broadcasts, check_choice, check_float, check_operand
from torchweld._core.convolution import convolve
from torchweld._core.portable import is_recording, keyword_only, recorded_as
from torchweld._core.precision import autocast_dtype, cast
from torchweld._ops.conv.convolution import portable
from torchweld._ops.norm.channel_norm.api import Activated, affine
from torchweld._ops.norm.channel_norm.autograd import Form, gapless

_Size = int | Sequence[int]
_ACTIVATIONS = ("identity", "relu")


def _check_layer(dims: int, input: Tensor, weight: Tensor, groups: int) -> None:
    check_float("input", input)
    check_float("weight", weight)
    if input.dim() not in (dims + 1, dims + 2):
        raise ValueError(f"input must be [batch, channels] and {dims} more sizes, got shape {tuple(input.shape)}")
    if weight.dim() != dims + 2 or weight.shape[1] * groups != input.shape[-1 - dims] or len(weight) % groups:
        raise ValueError(
            f"weight must be [out channels, {input.shape[-1 - dims]} / groups] and {dims} more sizes, "
            f"got shape {tuple(weight.shape)} with {groups} groups"
        )
    check_operand("weight", weight, weight.shape, input)
    if weight.dtype != input.dtype and autocast_dtype(input) is None:
        raise TypeError(f"weight must be {input.dtype} like the input, got {weight.dtype}")


def _convolve(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: tuple[Any, ...],
    scale: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    activation: str,
) -> Tensor:
    _check_layer(dims, input, weight, geometry[3])
    check_choice("activation", activation, _ACTIVATIONS)
    check_operand("bias", bias, weight.shape[:1], input)
    check_operand("scale", scale, weight.shape[:1], input)
    if scale is not None and scale.requires_grad:
        raise ValueError("scale must not require a gradient: for one that learns, use channel_affine")
    out = convolve(input, weight, None, *geometry)
    check_operand("residual", residual, out.shape, input)
    if mask is not None:
        if mask.dtype not in (torch.bool, torch.int8, torch.uint8):
            raise TypeError(f"mask must be bool, int8 or uint8, got {mask.dtype}")
        check_broadcasts("mask", mask, out.shape, out.device)
        mask = mask.expand(out.shape)
    if bias is None and scale is None and residual is None and mask is None and activation == "identity":
        return out
    batched = input.dim() == dims + 2
    if not batched:
        out, residual, mask = (
            out[None],
            residual if residual is None else residual[None],
            mask if mask is None else mask[None],
        )
    form = Form(0.0, activation, out.dtype, False)
    out = affine(gapless(out), cast(residual, out.dtype), scale, bias, None, None, form=form, keep=mask)
    return out if batched else out[0]


@recorded_as(portable.conv1d)
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """`torch.nn.functional.conv1d`, with the `scale`, `residual`, `mask` and `activation` of `conv2d`."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation, groups), scale, residual, mask, activation)


@recorded_as(portable.conv2d)
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """`activation((torch.nn.functional.conv2d(...) * scale + bias + residual) * mask)`.

    All that follows the convolution takes one pass, and the convolution's own output is not kept for backward.

    Args:
        scale: One constant for each output channel. For a scale that learns, use `channel_affine`.
        residual: Of the output's shape. It is cast to the output's dtype.
        mask: Booleans, or bytes of 0 and 1, that broadcast to the output.
        activation: "identity" or "relu".
    """
    return _convolve(2, input, weight, bias, (stride, padding, dilation, groups), scale, residual, mask, activation)


@recorded_as(portable.conv3d)
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Size = 1,
    padding: _Size | str = 0,
    dilation: _Size = 1,
    groups: int = 1,
    *,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    """`torch.nn.functional.conv3d`, with the `scale`, `residual`, `mask` and `activation` of `conv2d`."""
    return _convolve(3, input, weight, bias, (stride, padding, dilation, groups), scale, residual, mask, activation)


class _Conv(Activated):
    _activations = _ACTIVATIONS

    @keyword_only("residual", "mask")
    def forward(self, input: Tensor, residual: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting() or is_recording():
            out = self._conv_forward(input, self.weight, self.bias)  # type: ignore[operator]
            return portable.epilogue(out, residual, mask, self.activation)
        conv: Any = self
        padding = conv.padding
        if conv.padding_mode != "zeros":
            input, padding = F.pad(input, conv._reversed_padding_repeated_twice, conv.padding_mode), 0
        geometry = conv.stride, padding, conv.dilation, conv.groups
        dims = len(conv.kernel_size)
        return _convolve(dims, input, conv.weight, conv.bias, geometry, None, residual, mask, self.activation)


class Conv1d(_Conv, torch.nn.Conv1d):  # type: ignore[misc]
    """`torch.nn.Conv1d` on `conv1d`, with torch's arguments and state.

    `conv(input, residual=residual, mask=mask)` takes the function's residual and mask.

    Args:
        activation: "identity" or "relu".
    """


class Conv2d(_Conv, torch.nn.Conv2d):  # type: ignore[misc]
    """`torch.nn.Conv2d` on `conv2d`, with torch's arguments and state.

    `conv(input, residual=residual, mask=mask)` takes the function's residual and mask.

    Args:
        activation: "identity" or "relu".
    """


class Conv3d(_Conv, torch.nn.Conv3d):  # type: ignore[misc]
    """`torch.nn.Conv3d` on `conv3d`, with torch's arguments and state.

    `conv(input, residual=residual, mask=mask)` takes the function's residual and mask.

    Args:
        activation: "identity" or "relu".
    """
