"""Depthwise convolution in plain torch."""

import contextlib

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import cast


def depthwise_conv2d(
    input: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    with contextlib.nullcontext() if input.is_meta else torch.autocast(input.device.type, enabled=False):
        return F.conv2d(cast(input, dtype), cast(weight, dtype), cast(bias, dtype), padding=padding, groups=len(weight))
