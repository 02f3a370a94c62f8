"""Max pooling: checks and function."""

from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float
from torchweld._ops.conv.max_pool import reference
from torchweld._ops.conv.max_pool.autograd import MaxPool
from torchweld._ops.conv.max_pool.reference import Window


def covers(input: Tensor, window: Window) -> bool:
    return input.dim() == 4 and min(*input.shape[1:], *window.pooled(input.shape[2], input.shape[3])) >= 1


def max_pool(input: Tensor, window: Window) -> Tensor:
    """`torch.nn.functional.max_pool2d` with no dilation. The kernels' result is channels-last."""
    check_float("input", input)
    if not (window.is_supported() and covers(input, window)):
        raise ValueError(f"input must be images that hold a window of at most 25 places, got {input.shape}, {window}")
    return MaxPool.apply(input, window) if use_kernels(input) else reference.max_pool(input, window)
