"""How every pass over channels covers its tensor, in tiles of positions by channels.

A worker takes every so-manyth tile of one segment and one block of channels, and leaves partial sums for a small second
kernel to merge in a fixed order. `stride` is the distance between channels, or None where they are adjacent.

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
_MERGED = 8  # The most statistics for one program to merge.
STAGES = tl.constexpr(3)  # Each worker fetches two tiles ahead, so these few keep memory busy.


@triton.jit
def locate(workers: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's segment, its worker within that, and its channels as a row."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return slot // workers, slot % workers, channel


@triton.jit
def tile_at(
    index: tl.tensor,
    first_sample: tl.tensor,
    channel: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """A tile's offsets and mask, and how many positions it has. No tile spans two samples."""
    if stride is None:  # The segment is one long sample.
        first, row = index * ROWS, tl.arange(0, ROWS)[:, None]
        offset = (first_sample * size + first) * WIDTH + (row.to(tl.int64) * WIDTH + channel)
        inside = row < tl.minimum(size - first, ROWS).to(tl.int32)
    else:
        tiles = (size + ROWS - 1) // ROWS
        sample, first = first_sample + index // tiles, index % tiles * ROWS
        position = first + tl.arange(0, ROWS)[:, None]
        # The same number as `size`, but Triton knows whether it is a multiple of 16.
        offset, inside = (sample * WIDTH + channel) * stride + position, position < stride
    return offset, inside & (channel < WIDTH), tl.minimum(size - first, ROWS).to(tl.float32)


@triton.jit
def tile_count(samples: tl.tensor, size: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return samples * ((size + ROWS - 1) // ROWS)


@triton.jit
def coefficients(
    tensors: tl.tuple, eps: tl.tensor, segment: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tuple:
    """From the weight, bias, mean and variance: each channel's group, mu, rstd, gamma and beta."""
    group, real = segment * GROUPS + channel // (WIDTH // GROUPS), channel < WIDTH
    rstd = load_optional(tensors[3], group, real, 1.0)
    if tensors[3] is not None:
        rstd = tl.div_rn(tl.full(rstd.shape, 1.0, tl.float32), tl.sqrt_rn(rstd + eps))
    gamma, beta = load_optional(tensors[0], channel, real, 1.0), load_optional(tensors[1], channel, real, 0.0)
    return group, load_optional(tensors[2], group, real, 0.0), rstd, gamma, beta


def op_name(groups: int, width: int, normalizes: bool = True) -> str:
    """With no statistics, the kernels apply a convolution's bias, residual and activation."""
    if not normalizes:
        return "conv_epilogue"
    return "batch_norm" if groups == width else "group_norm"


class Walk:
    """How the passes cover an input whose statistics have `segments` rows."""

    def __init__(self, shape: torch.Size, strides: tuple[int, ...], device: torch.device, segments: int) -> None:
        (batch, self.width), size = shape[:2], math.prod(shape[2:])
        self.strides, self.elements = strides, shape.numel()
        self.channels_last = size == 1 or (self.width > 1 and strides[1] == 1)
        samples, available = batch // segments, multiprocessors(device)
        programs = available * _PROGRAMS_PER_MULTIPROCESSOR
        if self.channels_last:
            samples, size, self.tile = 1, samples * size, tiling(self.width, 128, _TILE_AREA)
            if self.width <= 4:
                self.tile = {**self.tile, "ROWS": _TILE_AREA // 4, "BLOCK": 4}
        else:
            rows, area = min(max(next_power_of_2(size), 16), 256), _TILE_AREA
            if size % 16:
                # Each element then has an address of its own, which takes registers and time, so a thread takes fewer.
                # A few small planes are cut finer still, to spread over the GPU.
                area = min(4 * next_power_of_2(max(self.width, rows, 64)), _TILE_AREA // 2)
                programs *= 2
            self.tile = {"WIDTH": self.width, "ROWS": rows, "BLOCK": area // rows, "num_warps": 4}
        lanes = segments * cdiv(self.width, self.tile["BLOCK"])
        self.workers = max(min(programs // lanes, samples * cdiv(size, self.tile["ROWS"])), 1)
        self.programs, self.rows = lanes * self.workers, segments * self.workers
        self.geometry = None if self.channels_last else size, size, samples, self.workers
        # Few channels have many workers each, whose partial sums would keep a few merging programs waiting.
        self.merged_channels = min(next_power_of_2(cdiv(self.width, 2 * available)), _MERGED)

    def alike(self, tensor: Tensor | None) -> Tensor | None:
        """The tensor laid out as the input is."""
        if tensor is None or tensor.stride() == self.strides:
            return tensor
        return (tensor.movedim(1, -1) if self.channels_last else tensor).contiguous()

    def merge(self, kernel: Kernel, mean: Tensor, *tensors: Any) -> None:
        segments, groups = mean.shape
        statistics = segments * groups
        block = self.merged_channels if (segments, groups) == (1, self.width) else _MERGED
        kernel(
            cdiv(statistics, block), *tensors, self.elements / statistics, statistics, self.workers,
            WIDTH=self.width, GROUPS=groups, ROWS=128, BLOCK=block,
        )  # fmt: skip

    def sweep(
        self, kernel: Kernel, tensors: tuple[Any, ...], per_channel: tuple[Any, ...], eps: float, activation: str
    ) -> None:
        """`per_channel` are the weight, the bias, the mean and the variance."""
        groups = self.width if per_channel[2] is None else per_channel[2].shape[1]
        kernel(
            self.programs, *tensors, *map(dense, per_channel), eps, *self.geometry,
            ACTIVATION=activation, GROUPS=groups, **self.tile,
        )  # fmt: skip


_planned = functools.lru_cache(1024)(Walk)


def walk_over(input: Tensor, mean: Tensor | None) -> Walk:
    """For an input with no gaps."""
    return _planned(input.shape, input.stride(), input.device, 1 if mean is None else mean.shape[0])
