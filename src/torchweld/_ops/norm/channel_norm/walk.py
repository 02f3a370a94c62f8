"""How every pass over channels covers its tensor, in tiles of positions by channels.

A worker takes every so-manyth tile of one segment and one block of channels, and leaves partial sums for a small second
kernel to merge in a fixed order.

No size is compiled in, so that a network's widths share a few variants and a new image size needs no other. The width
is `units * UNIT`, which tells Triton how rows are aligned. `PLANAR` kernels, for channels-first tensors, hold their
loop twice. One copy takes planes that are whole vectors of eight. The `NARROW` one takes any other, in tiles of half as
many rows, since each element then has an address of its own.

Passes that sum walk backwards and the others forwards, so that each starts on what the one before left in the L2 cache.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load_optional
from torchweld._core.launch import Kernel, cdiv, dense, multiprocessors, next_power_of_2
from torchweld._core.tiling import tiling

_TILE_AREA = 2048
_PROGRAMS_PER_MULTIPROCESSOR = 4
# A tile's channels. Group norm's tiles stay within a sample, whose planes may be small, so they are shorter.
_PLANAR_CHANNELS, _GROUPED_CHANNELS = 4, 16
_MERGED = 8  # The most statistics for one program to merge.
_VECTOR = tl.constexpr(8)
STAGES = tl.constexpr(3)  # Each worker fetches two tiles ahead, so these few keep memory busy.


@triton.jit
def locate(workers: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's segment, its worker within that, and its channels as a row."""
    blocks = ((width + BLOCK - 1) // BLOCK).to(tl.int32)
    slot, each = tl.program_id(0) // blocks, workers.to(tl.int32)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return (slot // each).to(tl.int64), (slot % each).to(tl.int64), channel


@triton.jit
def suits(size: tl.tensor, NARROW: tl.constexpr, PLANAR: tl.constexpr) -> tl.tensor:
    """Whether this copy of a kernel's loop is the one to run."""
    return (size % _VECTOR == 0) == (NARROW == 0) if PLANAR else True


@triton.jit
def tile_at(
    index: tl.tensor,
    segment: tl.tensor,
    channel: tl.tensor,
    shape: tl.tuple,
    NARROW: tl.constexpr,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """A tile's offsets and mask, and how many positions it has. It may span samples, so small planes fill it too."""
    positions, size, width = shape
    first, row = index * ROWS, tl.arange(0, ROWS)[:, None]
    count = tl.minimum(positions - first, ROWS).to(tl.int32)
    if not PLANAR:
        offset, inside = (segment * positions + first) * width + (row * width + channel), row < count
    elif NARROW == 0:
        vector, vectors = (segment * positions + first) // _VECTOR + row // _VECTOR, size // _VECTOR
        offset = (vector + (vector // vectors * (width - 1) + channel) * vectors) * _VECTOR + row % _VECTOR
        inside = row // _VECTOR < count // _VECTOR
    else:
        position = segment * positions + first + row
        # The hint makes a warp take neighbouring positions. No load is widened, since nothing is known to be aligned.
        offset = tl.max_contiguous(position + (position // size * (width - 1) + channel) * size, [ROWS, 1])
        inside = row < count
    return offset, inside & (channel < width), count.to(tl.float32)


@triton.jit
def coefficients(
    tensors: tl.tuple, eps: tl.tensor, segment: tl.tensor, channel: tl.tensor, width: tl.tensor, MEMBERS: tl.constexpr
) -> tuple:
    """From the weight, bias, mean and variance: each channel's group, mu, rstd, gamma and beta."""
    group, real = segment * (width // MEMBERS) + channel // MEMBERS, channel < width
    rstd = load_optional(tensors[3], group, real, 1.0)
    if tensors[3] is not None:
        rstd = tl.div_rn(tl.full(rstd.shape, 1.0, tl.float32), tl.sqrt_rn(rstd + eps))
    gamma, beta = load_optional(tensors[0], channel, real, 1.0), load_optional(tensors[1], channel, real, 0.0)
    return group, load_optional(tensors[2], group, real, 0.0), rstd, gamma, beta


def op_name(members: int, normalizes: bool = True) -> str:
    """With no statistics, the kernels apply a convolution's bias, residual and activation."""
    if not normalizes:
        return "conv_epilogue"
    return "batch_norm" if members == 1 else "group_norm"


class Walk:
    """How the passes cover an input whose statistics are `[segments, groups]`."""

    def __init__(
        self, shape: torch.Size, strides: tuple[int, ...], device: torch.device, segments: int, groups: int
    ) -> None:
        (batch, self.width), size = shape[:2], math.prod(shape[2:])
        self.strides, self.elements = strides, shape.numel()
        self.channels_last = size == 1 or (self.width > 1 and strides[1] == 1)
        positions, available, unit = batch // segments * size, multiprocessors(device), math.gcd(self.width, 8)
        if self.channels_last:
            tile, narrow = tiling(self.width, 128, _TILE_AREA), False
            block, warps = 4 if self.width <= 4 else tile["BLOCK"], tile["num_warps"]
        else:
            most = _PLANAR_CHANNELS if groups == self.width else _GROUPED_CHANNELS
            block, warps, narrow = min(next_power_of_2(self.width), most), 4, size % _VECTOR.value != 0
        rows, programs = _TILE_AREA // block, available * _PROGRAMS_PER_MULTIPROCESSOR << narrow
        self.tile = {"PLANAR": not self.channels_last, "UNIT": unit, "ROWS": rows, "BLOCK": block, "num_warps": warps}
        lanes = segments * cdiv(self.width, block)
        self.workers = max(min(programs // lanes, cdiv(positions, rows >> narrow)), 1)
        self.programs, self.rows, self.units = lanes * self.workers, segments * self.workers, self.width // unit
        self.geometry = positions, size, self.units, self.workers
        # Few channels have many workers each, whose partial sums would keep a few merging programs waiting.
        self.merged_channels = min(next_power_of_2(cdiv(self.width, 2 * available)), _MERGED)

    def members(self, mean: Tensor | None) -> int:
        """The channels in a group."""
        return 1 if mean is None else self.width // mean.shape[1]

    def alike(self, tensor: Tensor | None) -> Tensor | None:
        """The tensor laid out as the input is."""
        if tensor is None or tensor.stride() == self.strides:
            return tensor
        return (tensor.movedim(1, -1) if self.channels_last else tensor).contiguous()

    def merge(self, kernel: Kernel, mean: Tensor, *tensors: Any) -> None:
        segments, groups = mean.shape
        statistics = segments * groups
        by_channel = (segments, groups) == (1, self.width)
        block = self.merged_channels if by_channel else _MERGED
        kernel(
            cdiv(statistics, block), *tensors, self.elements / statistics, statistics, self.units, self.workers,
            MEMBERS=self.members(mean), BY_CHANNEL=by_channel, UNIT=self.tile["UNIT"], ROWS=128, BLOCK=block,
        )  # fmt: skip

    def sweep(
        self, kernel: Kernel, tensors: tuple[Any, ...], per_channel: tuple[Any, ...], eps: float, activation: str
    ) -> None:
        """`per_channel` are the weight, the bias, the mean and the variance."""
        kernel(
            self.programs, *tensors, *map(dense, per_channel), eps, *self.geometry,
            ACTIVATION=activation, MEMBERS=self.members(per_channel[2]), **self.tile,
        )  # fmt: skip


_planned = functools.lru_cache(1024)(Walk)


def walk_over(input: Tensor, mean: Tensor | None) -> Walk:
    """For an input with no gaps."""
    return _planned(input.shape, input.stride(), input.device, *((1, input.shape[1]) if mean is None else mean.shape))
