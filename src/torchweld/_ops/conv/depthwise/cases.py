"""Cases of the depthwise convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import autocast_dtype
from torchweld._ops.conv.depthwise.api import depthwise_conv2d


def _inputs(make: Maker, batch: int, channels: int, height: int, width: int, window: int) -> Inputs:
    layer = {"weight": make(channels, 1, window, window, std=1 / window), "bias": make(channels, std=0.5)}
    return {"input": make.image((batch, channels, height, width), True), **layer}


def _plain(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(input, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))


def _residual_inputs(make: Maker, batch: int, channels: int, height: int, width: int, window: int) -> Inputs:
    """The input is fp32, as a residual stream is under autocast."""
    stream = Maker(make.device, torch.float32).image((batch, channels, height, width), True)
    return _inputs(make, 0, channels, height, width, window) | {"input": stream}


def _residual(input: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return depthwise_conv2d(input, weight, bias, "same", autocast_dtype(input) or weight.dtype, passthrough=True)


def _plain_residual(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return _plain(drop, input.to(weight.dtype), weight, bias), input.view_as(input)


# Batch, channels, height, width and window.
CASES = [
    Case(
        "depthwise_conv2d", _inputs, lambda input, weight, bias: depthwise_conv2d(input, weight, bias, "same"), _plain,
        [(2, 8, 2, 5, 3), (1, 35, 3, 9, 5)], huge=(40, 96, 14, 14, 7),
    ),
    Case(
        "depthwise_conv2d-residual", _residual_inputs, _residual, _plain_residual,
        [(2, 8, 2, 5, 3), (2, 5, 4, 8, 7)], huge=(40, 96, 14, 14, 7),
    ),
]  # fmt: skip
