"""Max pooling in plain torch."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    height: int
    width: int
    row_stride: int
    column_stride: int
    row_padding: int
    column_padding: int

    def pooled(self, height: int, width: int) -> tuple[int, int]:
        return (
            (height + 2 * self.row_padding - self.height) // self.row_stride + 1,
            (width + 2 * self.column_padding - self.width) // self.column_stride + 1,
        )

    def is_supported(self) -> bool:
        """The kernels unroll it."""
        padded = 0 <= 2 * self.row_padding <= self.height and 0 <= 2 * self.column_padding <= self.width
        return padded and min(self[:4]) >= 1 and self.height * self.width <= 25


def max_pool(input: Tensor, window: Window) -> Tensor:
    return F.max_pool2d(input, window[:2], window[2:4], window[4:])
