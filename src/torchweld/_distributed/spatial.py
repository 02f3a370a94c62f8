"""The frozen bottleneck on images whose height is split across ranks."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.collectives import check_rank_sizes, place_in
from torchweld._core.convolution import convolve
from torchweld._core.precision import cast
from torchweld._distributed.halo import HaloExchange
from torchweld._ops.conv.convolution.bottleneck import FrozenBottleneck


def _strided(heights: Sequence[int], stride: int) -> list[int]:
    """An output row stays with the rank that has the input row at its centre."""
    edges = (-(-edge // stride) for edge in (0, *itertools.accumulate(heights)))
    return [stop - start for start, stop in itertools.pairwise(edges)]


class SpatialBottleneck(FrozenBottleneck):
    """`FrozenBottleneck`, with its arguments and state, on images whose height is split across ranks.

    A weight's gradient is this rank's part of the sum.

    Args:
        exchange: Says which ranks share an image, and how their rows travel; by default, all ranks. Blocks can share
            one.
    """

    def __init__(self, *args: Any, exchange: HaloExchange | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.exchange = exchange or HaloExchange()

    def output_heights(self, heights: Sequence[int]) -> list[int]:
        """Every rank's rows of the output, given those of the input. They are the `heights` of the next block."""
        return _strided(heights, self.conv1.stride[0] * self.conv2.stride[0])

    def forward(self, input: Tensor, *, heights: Sequence[int] | None = None) -> Tensor:
        """This rank's rows of the output.

        Args:
            input: `[batch, channels, this rank's rows, width]`.
            heights: Every rank's rows. Without them, all but the last rank's must be a multiple of the stride.
        """
        self._check(input)
        rank, ranks = place_in(self.exchange.process_group)
        stride, own = self.conv1.stride[0] * self.conv2.stride[0], input.shape[2]
        if heights is None and own % stride and rank < ranks - 1:
            raise ValueError(
                f"this rank's {own} rows are no multiple of the stride {stride}: give every rank's heights"
            )
        if heights is not None:
            check_rank_sizes("heights", heights, own, self.exchange.process_group)
        inner = heights and _strided(heights, self.conv1.stride[0])
        start, inner_start = (sum(sizes[:rank]) if sizes else 0 for sizes in (heights, inner))

        hidden = self.bn1(_convolve(self.conv1, input, start))
        hidden = self.exchange(hidden, self.conv2.dilation[0], 2, sizes=inner)
        hidden = _convolve(self.conv3, self.bn2(_convolve(self.conv2, hidden, inner_start)), 0)
        residual = input if self.downsample is None else self.downsample[1](_convolve(self.downsample[0], input, start))
        return self.bn3(hidden, residual=cast(residual, hidden.dtype))


def _convolve(conv: Any, rows: Tensor, start: int) -> Tensor:
    """`rows` come with their halo, and the first of this rank's own is row `start` of the image."""
    reach, skipped = 2 * conv.padding[0], -start % conv.stride[0]
    rows = rows[:, :, skipped:] if skipped else rows
    starved = rows.shape[2] <= reach
    if starved:  # Torch refuses to make no rows, but this rank must stay in the graph for backward's exchange.
        rows = F.pad(rows, (0, 0, 0, reach + 1))
    out = convolve(rows, conv.weight, None, conv.stride, (0, conv.padding[1]), conv.dilation, conv.groups)
    return out[:, :, :0] if starved else out
