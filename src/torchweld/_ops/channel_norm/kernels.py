"""The kernels of norms over channels. All four passes walk tiles of positions by channels in the same way.

A worker takes every so-manyth tile of one segment and one block of channels, and leaves partial sums for a small second
kernel to merge in a fixed order. `stride` is the distance between channels, or None where they are adjacent.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load, sum_partials
from torchweld._core.launch import Kernel, cdiv, dense, multiprocessors, next_power_of_2
from torchweld._ops.pointwise.kernels import activate, tiling

_TILE_AREA = 2048
_PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit
def _place(workers: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """This program's segment, its worker within that, and its channels as a row."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return slot // workers, slot % workers, channel


@triton.jit
def _tile(
    index: tl.tensor,
    first_sample: tl.tensor,
    channel: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """A tile's offsets and mask, and how many positions it has. No tile spans two samples."""
    tiles = (size + ROWS - 1) // ROWS
    sample, first = first_sample + index // tiles, index % tiles * ROWS
    position = first + tl.arange(0, ROWS)[:, None]
    if stride is None:
        offset, inside = (sample * size + position) * WIDTH + channel, position < size
    else:
        # The same number as `size`, but Triton knows whether it is a multiple of 16.
        offset, inside = (sample * WIDTH + channel) * stride + position, position < stride
    return offset, inside & (channel < WIDTH), tl.minimum(size - first, ROWS).to(tl.float32)


@triton.jit
def _per_channel(values: tl.tensor, index: tl.tensor, mask: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if values is None:
        result = tl.full(index.shape, ABSENT, tl.float32)
    else:
        result = tl.load(values + index, mask=mask, other=ABSENT).to(tl.float32)
    return result


@triton.jit
def _coefficients(
    tensors: tl.tuple, eps: tl.tensor, segment: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr, GROUPS: tl.constexpr
) -> tuple:
    """For each channel, from the weight, bias, mean and variance: its statistics' index, and the four terms."""
    group, real = segment * GROUPS + channel // (WIDTH // GROUPS), channel < WIDTH
    inverse = _per_channel(tensors[3], group, real, 1.0)
    if tensors[3] is not None:
        inverse = tl.div_rn(tl.full(inverse.shape, 1.0, tl.float32), tl.sqrt_rn(inverse + eps))
    gain, shift = _per_channel(tensors[0], channel, real, 1.0), _per_channel(tensors[1], channel, real, 0.0)
    return group, _per_channel(tensors[2], group, real, 0.0), inverse, gain, shift


@Kernel
def _measure(
    input: tl.tensor,
    partials: tl.tensor,
    stride: tl.tensor,
    size: tl.int64,
    samples: tl.int64,
    workers: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, worker, channel = _place(workers, WIDTH, BLOCK)
    offset, mask, count = _tile(worker, segment * samples, channel, stride, size, WIDTH, ROWS)
    x = load(input + offset, mask)
    # Squares are taken about the first tile's mean, so a large mean does not cancel the variance.
    pivot = tl.sum(x, 0)[None, :] / count
    total = tl.where(mask, x - pivot, 0.0)
    squares = total * total
    for index in range(worker + workers, samples * ((size + ROWS - 1) // ROWS), workers):
        offset, mask, positions = _tile(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        deviation = tl.where(mask, load(input + offset, mask) - pivot, 0.0)
        total, squares, count = total + deviation, squares + deviation * deviation, count + positions
    drift = tl.sum(total, 0)[None, :] / count
    slot = partials + (segment * workers + worker) * 3 * WIDTH + channel
    tl.store(slot, tl.zeros_like(drift) + count, mask=channel < WIDTH)
    tl.store(slot + WIDTH, pivot + drift, mask=channel < WIDTH)
    tl.store(slot + 2 * WIDTH, tl.sum(squares, 0)[None, :] - drift * drift * count, mask=channel < WIDTH)


@triton.jit
def _members(
    first: tl.tensor,
    statistic: tl.tensor,
    statistics: tl.tensor,
    workers: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """The rows of partial sums and the channels that belong to each statistic, `ROWS` at a time, with their mask."""
    members: tl.constexpr = WIDTH // GROUPS
    item = first + tl.arange(0, ROWS)[:, None]
    row, channel = statistic // GROUPS * workers + item // members, statistic % GROUPS * members + item % members
    return row, channel, (item < workers * members) & (statistic < statistics)


@Kernel
def _merge_moments(
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    momentum: tl.float32,
    count: tl.float32,
    statistics: tl.int64,
    workers: tl.int64,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    statistic = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * (WIDTH // GROUPS), ROWS):
        row, channel, mask = _members(first, statistic, statistics, workers, WIDTH, GROUPS, ROWS)
        slot = partials + row * 3 * WIDTH + channel
        total += load(slot, mask) * load(slot + WIDTH, mask)
    center = tl.sum(total, 0)[None, :] / count
    total, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * (WIDTH // GROUPS), ROWS):
        row, channel, mask = _members(first, statistic, statistics, workers, WIDTH, GROUPS, ROWS)
        slot = partials + row * 3 * WIDTH + channel
        share, deviation = load(slot, mask), load(slot + WIDTH, mask) - center
        total += share * deviation
        squares += load(slot + 2 * WIDTH, mask) + share * deviation * deviation
    center += tl.sum(total, 0)[None, :] / count
    spread = tl.sum(squares, 0)[None, :]
    spread, real = tl.where(spread < 0, 0.0, spread), statistic < statistics
    tl.store(mean + statistic, center, mask=real)
    tl.store(variance + statistic, spread / count, mask=real)
    if running_mean is not None:
        old_mean, old_var = load(running_mean + statistic, real), load(running_var + statistic, real)
        tl.debug_barrier()  # Several threads read each value that one of them writes.
        tl.store(running_mean + statistic, old_mean * (1 - momentum) + center * momentum, mask=real)
        tl.store(running_var + statistic, old_var * (1 - momentum) + spread / (count - 1) * momentum, mask=real)


@Kernel
def _forward(
    input: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    stride: tl.tensor,
    size: tl.int64,
    samples: tl.int64,
    workers: tl.int64,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, worker, channel = _place(workers, WIDTH, BLOCK)
    _, center, inverse, gain, shift = _coefficients(
        (weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS
    )
    for index in range(worker, samples * ((size + ROWS - 1) // ROWS), workers):
        offset, mask, _positions = _tile(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        value = (load(input + offset, mask) - center) * inverse * gain + shift
        if residual is not None:
            value += load(residual + offset, mask)
        tl.store(out + offset, activate(value, ACTIVATION, out.dtype.element_ty == tl.float32)[0], mask=mask)


@Kernel
def _reduce(
    grad_out: tl.tensor,
    out: tl.tensor,
    input: tl.tensor,
    masked: tl.tensor,
    sums: tl.tensor,
    products: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    stride: tl.tensor,
    size: tl.int64,
    samples: tl.int64,
    workers: tl.int64,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, worker, channel = _place(workers, WIDTH, BLOCK)
    _, center, inverse, gain, shift = _coefficients(
        (weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS
    )
    total, product = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for index in range(worker, samples * ((size + ROWS - 1) // ROWS), workers):
        offset, mask, _positions = _tile(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        normed = tl.where(mask, (load(input + offset, mask) - center) * inverse, 0.0)
        slope = activate(normed * gain + shift, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
        grad = load(grad_out + offset, mask) * slope
        if out is not None:
            grad = tl.where(load(out + offset, mask) <= 0, 0.0, grad)
            tl.store(masked + offset, grad, mask=mask)
        total, product = total + grad, product + grad * normed
    slot = (segment * workers + worker) * WIDTH + channel
    tl.store(sums + slot, tl.sum(total, 0)[None, :], mask=channel < WIDTH)
    tl.store(products + slot, tl.sum(product, 0)[None, :], mask=channel < WIDTH)


@Kernel
def _merge_gradients(
    sums: tl.tensor,
    products: tl.tensor,
    weight: tl.tensor,
    grad_means: tl.tensor,
    count: tl.float32,
    statistics: tl.int64,
    workers: tl.int64,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    statistic = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total, product = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * (WIDTH // GROUPS), ROWS):
        row, channel, mask = _members(first, statistic, statistics, workers, WIDTH, GROUPS, ROWS)
        gain = _per_channel(weight, channel, mask, 1.0)
        total += load(sums + row * WIDTH + channel, mask) * gain
        product += load(products + row * WIDTH + channel, mask) * gain
    tl.store(grad_means + statistic, tl.sum(total, 0)[None, :] / count, mask=statistic < statistics)
    tl.store(grad_means + statistics + statistic, tl.sum(product, 0)[None, :] / count, mask=statistic < statistics)


@Kernel
def _backward(
    grad_out: tl.tensor,
    input: tl.tensor,
    grad_input: tl.tensor,
    grad_means: tl.tensor,
    statistics: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    stride: tl.tensor,
    size: tl.int64,
    samples: tl.int64,
    workers: tl.int64,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, worker, channel = _place(workers, WIDTH, BLOCK)
    group, center, inverse, gain, shift = _coefficients(
        (weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS
    )
    grad_mean = _per_channel(grad_means, group, channel < WIDTH, 0.0)
    product_mean = _per_channel(grad_means, statistics + group, channel < WIDTH, 0.0)
    for index in range(worker, samples * ((size + ROWS - 1) // ROWS), workers):
        offset, mask, _positions = _tile(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        normed = (load(input + offset, mask) - center) * inverse
        slope = activate(normed * gain + shift, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
        grad = load(grad_out + offset, mask) * slope * gain
        if grad_means is not None:
            grad -= grad_mean + normed * product_mean
        tl.store(grad_input + offset, grad * inverse, mask=mask)


class _Walk:
    """How the passes cover an input whose statistics have `segments` rows."""

    def __init__(self, input: Tensor, segments: int) -> None:
        self.input, (batch, self.width), size = input, input.shape[:2], math.prod(input.shape[2:])
        self.channels_last = size == 1 or not input.is_contiguous()
        samples = batch // segments
        if self.channels_last:
            samples, size, self.tile = 1, samples * size, tiling(self.width, 128, _TILE_AREA)
        else:
            rows = min(max(next_power_of_2(size), 16), 256)
            self.tile = {"WIDTH": self.width, "ROWS": rows, "BLOCK": _TILE_AREA // rows, "num_warps": 4}
        lanes = segments * cdiv(self.width, self.tile["BLOCK"])
        wanted = multiprocessors(input.device) * _PROGRAMS_PER_MULTIPROCESSOR // lanes
        self.workers = max(min(wanted, samples * cdiv(size, self.tile["ROWS"])), 1)
        self.programs, self.rows = lanes * self.workers, segments * self.workers
        self.geometry = None if self.channels_last else size, size, samples, self.workers

    def alike(self, tensor: Tensor | None) -> Tensor | None:
        """The tensor laid out as the input is."""
        if tensor is None or tensor.stride() == self.input.stride():
            return tensor
        return (tensor.movedim(1, -1) if self.channels_last else tensor).contiguous()

    def merge(self, kernel: Kernel, statistics: Tensor, *tensors: Any) -> None:
        count, groups = self.input.numel() / statistics.numel(), statistics.shape[1]
        kernel(
            cdiv(statistics.numel(), 8), *tensors, count, statistics.numel(), self.workers,
            WIDTH=self.width, GROUPS=groups, ROWS=128, BLOCK=8,
        )  # fmt: skip

    def sweep(self, kernel: Kernel, tensors: tuple[Any, ...], per_channel: tuple[Any, ...], *options: Any) -> None:
        """`per_channel` are the weight, the bias, the mean and the variance; `options` are eps and the activation."""
        groups = self.width if per_channel[2] is None else per_channel[2].shape[1]
        kernel(
            self.programs, *tensors, *map(dense, per_channel), options[0], *self.geometry,
            ACTIVATION=options[1], GROUPS=groups, **self.tile,
        )  # fmt: skip


def _segments(mean: Tensor | None) -> int:
    return 1 if mean is None else mean.shape[0]


def channel_moments(
    outputs: tuple[Tensor, Tensor],
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    _groups: int,
    _per_sample: bool,
    momentum: float,
) -> None:
    mean, variance = outputs
    walk = _Walk(input, _segments(mean))
    partials = mean.new_empty(walk.rows, 3, walk.width)
    _measure(walk.programs, input, partials, *walk.geometry, **walk.tile)
    running = dense(running_mean), dense(running_var)
    walk.merge(_merge_moments, mean, partials, mean, variance, *running, momentum)
    for given, updated in zip((running_mean, running_var), running, strict=True):
        if given is not None and updated is not None and updated is not given:
            given.copy_(updated)


def channel_apply(out: Tensor, input: Tensor, residual: Tensor | None, *arguments: Any) -> None:
    *per_channel, eps, activation, _ = arguments
    walk = _Walk(input, _segments(per_channel[2]))
    walk.sweep(_forward, (input, walk.alike(residual), out), tuple(per_channel), eps, activation)


def channel_reduce(
    outputs: tuple[Any, ...], grad_out: Tensor, out: Tensor | None, input: Tensor, *arguments: Any
) -> None:
    masked, grad_weight, grad_bias, grad_means = outputs
    per_channel, (eps, activation) = arguments[:4], arguments[4:6]
    walk = _Walk(input, _segments(per_channel[2]))
    # Apart, so that neither's alignment depends on the batch size.
    sums, products = (input.new_empty(1, walk.rows, walk.width, dtype=torch.float32) for _ in range(2))
    walk.sweep(
        _reduce, (walk.alike(grad_out), walk.alike(out), input, masked, sums, products), per_channel, eps, activation
    )
    for partials, grad in ((products, grad_weight), (sums, grad_bias)):
        if grad is not None:
            sum_partials(partials, grad)
    if grad_means is not None:
        walk.merge(_merge_gradients, per_channel[2], sums, products, dense(per_channel[0]), grad_means)


def channel_gradient(grad_input: Tensor, grad_out: Tensor, input: Tensor, *arguments: Any) -> None:
    *per_channel, grad_means, eps, activation = arguments
    walk = _Walk(input, _segments(per_channel[2]))
    statistics = 0 if grad_means is None else grad_means.numel() // 2
    tensors = walk.alike(grad_out), input, grad_input, grad_means, statistics
    walk.sweep(_backward, tensors, tuple(per_channel), eps, activation)
