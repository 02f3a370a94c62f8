"""Depthwise convolution: checks, function, and the forms in which it beats cuDNN."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES, use_kernels
from torchweld._core.checks import check_float, check_float_dtype, check_operand
from torchweld._core.precision import autocast_dtype
from torchweld._ops.conv.depthwise import reference
from torchweld._ops.conv.depthwise.autograd import DepthwiseConv

_WINDOWS = (3, 5, 7)  # The kernels keep a whole window in each thread's registers.

Pair = int | Sequence[int]


def _pair(value: Pair) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * 2 if len(values) == 1 else values


def _padding(padding: Pair | str, window: int) -> tuple[int, ...]:
    if isinstance(padding, str):
        return {"same": _pair(window // 2), "valid": (0, 0)}.get(padding, ())
    return _pair(padding)


def _problem(input: Tensor, weight: Tensor, padding: Pair | str) -> str | None:
    if input.dim() != 4 or not 0 < input.shape[1] < 2**31:
        return f"input must be [batch, channels, height, width] with 1 to 2^31 - 1 channels, got {tuple(input.shape)}"
    window = weight.shape[-1] if weight.dim() else 0
    if window not in _WINDOWS or weight.shape != (input.shape[1], 1, window, window):
        return f"weight must have shape ({input.shape[1]}, 1, k, k) with k in {_WINDOWS}, got {tuple(weight.shape)}"
    pads = _padding(padding, window)
    if len(pads) != 2 or not (0 <= pads[0] < window and 0 <= pads[1] < window):
        return f"padding must be 'same', 'valid', or one or two integers from 0 to {window - 1}, got {padding!r}"
    return None


def is_faster(input: Tensor, weight: Tensor, stride: Pair, padding: Pair | str, dilation: Pair) -> bool:
    """Whether `depthwise_conv2d` computes this convolution, and beats cuDNN at it on channels-last images.

    It reads neither the batch size nor the image's, so the answer holds for all of them.
    """
    if _pair(stride) != (1, 1) or _pair(dilation) != (1, 1) or _problem(input, weight, padding):
        return False
    # On an H100, 7 x 7 is 2.5 to 3 times as fast in 16 bits, and 5 x 5 is 1.2 to 2 times. 3 x 3 is only level.
    return input.dtype in KERNEL_DTYPES and weight.dtype in KERNEL_DTYPES and weight.shape[-1] > 3 and len(weight) >= 32


@overload
def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Pair | str,
    dtype: torch.dtype | None = None,
    *,
    passthrough: Literal[False] = False,
) -> Tensor: ...


@overload
def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Pair | str,
    dtype: torch.dtype | None = None,
    *,
    passthrough: Literal[True],
) -> tuple[Tensor, Tensor]: ...


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Pair | str,
    dtype: torch.dtype | None = None,
    *,
    passthrough: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.functional.conv2d` with one filter for each channel, and a stride and dilation of 1.

    The kernels read each operand in its own dtype, sum in fp32 and round once. Each gradient has its operand's dtype.
    Their result and the input's gradient are channels-last; an input in another layout is copied first.

    Args:
        dtype: The result's. By default it is autocast's, or else the input's.
        passthrough: Also return a view of the input, for a residual branch to read but not to modify. Its gradient
            joins the input's inside the backward kernel, which saves a pass.
    """
    check_float("input", input)
    check_float("weight", weight)
    if problem := _problem(input, weight, padding):
        raise ValueError(problem)
    check_operand("weight", weight, weight.shape, input)
    check_operand("bias", bias, weight.shape[:1], input)
    dtype = dtype or autocast_dtype(input) or input.dtype
    check_float_dtype("dtype", dtype)
    window, height, width = weight.shape[-1], input.shape[2], input.shape[3]
    row_padding, column_padding = _padding(padding, window)
    if height < max(window - 2 * row_padding, 1) or width < max(window - 2 * column_padding, 1):
        raise ValueError(f"input must hold a window of {window} with padding {padding!r}, got {height} x {width}")
    if not (use_kernels(input) and dtype in KERNEL_DTYPES):
        out = reference.depthwise_conv2d(input, weight, bias, (row_padding, column_padding), dtype)
    elif passthrough and input.requires_grad:
        return DepthwiseConv.apply(input, weight, bias, row_padding, column_padding, dtype, True)
    else:
        out = DepthwiseConv.apply(input, weight, bias, row_padding, column_padding, dtype, False)
    return (out, input) if passthrough else out
