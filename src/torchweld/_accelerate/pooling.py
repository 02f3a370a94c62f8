"""The rule for max pooling."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.utils import _pair

from torchweld._accelerate import probe
from torchweld._accelerate.swap import Forward, Fusion, acts_as, suit_kernels
from torchweld._ops.conv.max_pool.api import covers, max_pool
from torchweld._ops.conv.max_pool.reference import Window


def _window_of(pool: Any) -> Window | None:
    sizes = [size for pair in (pool.kernel_size, pool.stride, pool.padding) for size in _pair(pair)]
    if pool.return_indices or pool.ceil_mode or set(_pair(pool.dilation)) != {1} or len(sizes) != len(Window._fields):
        return None
    window = Window(*map(int, sizes))
    return window if window.is_supported() else None


class MaxPoolFusion(Fusion):
    kind = "MaxPool2d"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        window = _window_of(module)
        if kwargs or len(args) != 1 or window is None or not suit_kernels(args):
            return original(module, *args, **kwargs)
        (input,) = args
        channels_last = input.is_contiguous(memory_format=torch.channels_last) and not input.is_contiguous()
        if channels_last and input.is_floating_point() and covers(input, window):
            return max_pool(input, window)
        return original(module, input)

    def check(self, module: Module) -> None:
        probe.compare(module, self, torch.randn(1, 25, 25, 2).movedim(-1, 1))


def match(module: Module) -> Fusion | None:
    return MaxPoolFusion() if acts_as(module, torch.nn.MaxPool2d) and _window_of(module) else None
