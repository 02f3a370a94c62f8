"""The kernels of norms over channels: statistics, the forward pass, and the two halves of backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import load, sum_partials
from torchweld._core.launch import Kernel, dense
from torchweld._ops.norm.channel_norm.walk import (
    STAGES,
    coefficients,
    locate,
    or_constant,
    tile_at,
    tile_count,
    walk_over,
)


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
    segment, worker, channel = locate(workers, WIDTH, BLOCK)
    last = tile_count(samples, size, ROWS) - 1
    offset, mask, count = tile_at(last - worker, segment * samples, channel, stride, size, WIDTH, ROWS)
    x = load(input + offset, mask)
    # Squares are taken about the first tile's mean, so a large mean does not cancel the variance.
    pivot = tl.sum(x, 0)[None, :] / count
    total = tl.where(mask, x - pivot, 0.0)
    squares = total * total
    for index in tl.range(worker + workers, last + 1, workers, num_stages=STAGES):
        offset, mask, positions = tile_at(last - index, segment * samples, channel, stride, size, WIDTH, ROWS)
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
    keep: tl.tensor,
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
    segment, worker, channel = locate(workers, WIDTH, BLOCK)
    _, center, inverse, gain, shift = coefficients((weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS)
    for index in tl.range(worker, tile_count(samples, size, ROWS), workers, num_stages=STAGES):
        offset, mask, _positions = tile_at(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        value = (load(input + offset, mask) - center) * inverse * gain + shift
        if residual is not None:
            value += load(residual + offset, mask)
        if keep is not None:
            value = tl.where(tl.load(keep + offset, mask=mask, other=0) != 0, value, 0.0)
        tl.store(out + offset, activate(value, ACTIVATION, out.dtype.element_ty == tl.float32)[0], mask=mask)


@Kernel
def _reduce(
    grad_out: tl.tensor,
    out: tl.tensor,
    input: tl.tensor,
    masked: tl.tensor,
    partials: tl.tensor,
    rows: tl.int64,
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
    segment, worker, channel = locate(workers, WIDTH, BLOCK)
    _, center, inverse, gain, shift = coefficients((weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS)
    total, product = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    last = tile_count(samples, size, ROWS) - 1
    for index in tl.range(worker, last + 1, workers, num_stages=STAGES):
        offset, mask, _positions = tile_at(last - index, segment * samples, channel, stride, size, WIDTH, ROWS)
        normed = tl.where(mask, (load(input + offset, mask) - center) * inverse, 0.0)
        slope = activate(normed * gain + shift, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
        grad = load(grad_out + offset, mask) * slope
        if out is not None:
            grad = tl.where(load(out + offset, mask) <= 0, 0.0, grad)
            tl.store(masked + offset, grad, mask=mask)
        total, product = total + grad, product + grad * normed
    slot = partials + (segment * workers + worker) * WIDTH + channel
    tl.store(slot, tl.sum(total, 0)[None, :], mask=channel < WIDTH)
    tl.store(slot + rows * WIDTH, tl.sum(product, 0)[None, :], mask=channel < WIDTH)


@Kernel
def _merge_gradients(
    partials: tl.tensor,
    rows: tl.int64,
    weight: tl.tensor,
    grad_means: tl.tensor,
    grad_bias: tl.tensor,
    grad_weight: tl.tensor,
    count: tl.float32,
    statistics: tl.int64,
    workers: tl.int64,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Where a statistic is all of one channel, its sums are also the bias's and the weight's gradients."""
    statistic = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total, product = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * (WIDTH // GROUPS), ROWS):
        row, channel, mask = _members(first, statistic, statistics, workers, WIDTH, GROUPS, ROWS)
        gain = 1.0 if GROUPS == WIDTH else or_constant(weight, channel, mask, 1.0)
        total += load(partials + row * WIDTH + channel, mask) * gain
        product += load(partials + (rows + row) * WIDTH + channel, mask) * gain
    totals, products, real = tl.sum(total, 0)[None, :], tl.sum(product, 0)[None, :], statistic < statistics
    if grad_bias is not None:
        tl.store(grad_bias + statistic, totals, mask=real)
    if grad_weight is not None:
        tl.store(grad_weight + statistic, products, mask=real)
    last_gain = or_constant(weight, statistic % WIDTH, real, 1.0) if GROUPS == WIDTH else 1.0
    tl.store(grad_means + statistic, totals * last_gain / count, mask=real)
    tl.store(grad_means + statistics + statistic, products * last_gain / count, mask=real)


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
    segment, worker, channel = locate(workers, WIDTH, BLOCK)
    group, center, inverse, gain, shift = coefficients(
        (weight, bias, mean, variance), eps, segment, channel, WIDTH, GROUPS
    )
    grad_mean = or_constant(grad_means, group, channel < WIDTH, 0.0)
    product_mean = or_constant(grad_means, statistics + group, channel < WIDTH, 0.0)
    for index in tl.range(worker, tile_count(samples, size, ROWS), workers, num_stages=STAGES):
        offset, mask, _positions = tile_at(index, segment * samples, channel, stride, size, WIDTH, ROWS)
        normed = (load(input + offset, mask) - center) * inverse
        slope = activate(normed * gain + shift, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
        grad = load(grad_out + offset, mask) * slope * gain
        if grad_means is not None:
            grad -= grad_mean + normed * product_mean
        tl.store(grad_input + offset, grad * inverse, mask=mask)


@Kernel
def _frozen_backward(
    grad_out: tl.tensor,
    out: tl.tensor,
    keep: tl.tensor,
    grad_input: tl.tensor,
    masked: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    stride: tl.tensor,
    size: tl.int64,
    samples: tl.int64,
    workers: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment, worker, channel = locate(workers, WIDTH, BLOCK)
    _, _center, inverse, gain, _shift = coefficients(
        (weight, None, None, variance), eps, segment, channel, WIDTH, WIDTH
    )
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for index in tl.range(worker, tile_count(samples, size, ROWS), workers, num_stages=STAGES):
        offset, mask, _positions = tile_at(index, 0, channel, stride, size, WIDTH, ROWS)
        grad = load(grad_out + offset, mask)
        if out is not None:
            grad = tl.where(load(out + offset, mask) <= 0, 0.0, grad)
        if keep is not None:
            grad = tl.where(tl.load(keep + offset, mask=mask, other=0) != 0, grad, 0.0)
        if masked is not None:
            tl.store(masked + offset, grad, mask=mask)
        if grad_input is not None:
            tl.store(grad_input + offset, grad * (gain * inverse), mask=mask)
        total += grad
    if sums is not None:
        tl.store(sums + worker * WIDTH + channel, tl.sum(total, 0)[None, :], mask=channel < WIDTH)


def _as_bytes(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else keep.view(torch.int8)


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
    walk = walk_over(input, mean)
    partials = mean.new_empty(size=(walk.rows, 3, walk.width))
    _measure(walk.programs, input, partials, *walk.geometry, **walk.tile)
    running = dense(running_mean), dense(running_var)
    walk.merge(_merge_moments, mean, partials, mean, variance, *running, momentum)
    for given, updated in zip((running_mean, running_var), running, strict=True):
        if given is not None and updated is not None and updated is not given:
            given.copy_(updated)


def channel_apply(out: Tensor, input: Tensor, residual: Tensor | None, keep: Tensor | None, *arguments: Any) -> None:
    *per_channel, eps, activation, _ = arguments
    walk = walk_over(input, per_channel[2])
    walk.sweep(
        _forward, (input, walk.alike(residual), _as_bytes(walk.alike(keep)), out), tuple(per_channel), eps, activation
    )


def channel_reduce(
    outputs: tuple[Any, ...], grad_out: Tensor, out: Tensor | None, input: Tensor, *arguments: Any
) -> None:
    masked, grad_weight, grad_bias, grad_means = outputs
    per_channel, (eps, activation) = arguments[:4], arguments[4:6]
    walk = walk_over(input, per_channel[2])
    partials = input.new_empty(size=(2, walk.rows, walk.width), dtype=torch.float32)
    tensors = walk.alike(grad_out), walk.alike(out), input, masked, partials, walk.rows
    walk.sweep(_reduce, tensors, per_channel, eps, activation)
    grads = grad_bias, grad_weight
    if grad_means is not None:
        weight, _, mean, _ = per_channel
        merged, grads = (grads, (None, None)) if mean.shape == (1, walk.width) else ((None, None), grads)
        walk.merge(_merge_gradients, mean, partials, walk.rows, dense(weight), grad_means, *merged)
    if grads[0] is not None or grads[1] is not None:
        sum_partials(partials, *(partials.new_empty(walk.width) if grad is None else grad for grad in grads))


def channel_gradient(grad_input: Tensor, grad_out: Tensor, input: Tensor, *arguments: Any) -> None:
    *per_channel, grad_means, eps, activation = arguments
    walk = walk_over(input, per_channel[2])
    statistics = 0 if grad_means is None else grad_means.numel() // 2
    tensors = walk.alike(grad_out), input, grad_input, grad_means, statistics
    walk.sweep(_backward, tensors, tuple(per_channel), eps, activation)


def channel_frozen_backward(
    outputs: tuple[Any, ...], grad_out: Tensor, out: Tensor | None, keep: Tensor | None, *arguments: Any
) -> None:
    (grad_input, masked, grad_bias), (weight, variance, eps) = outputs, arguments[:3]
    walk = walk_over(grad_out if out is None else out, None)
    sums = None if grad_bias is None else grad_out.new_empty(1, walk.rows, walk.width, dtype=torch.float32)
    _frozen_backward(
        walk.programs, walk.alike(grad_out), out, _as_bytes(walk.alike(keep)), grad_input, masked, sums,
        dense(weight), dense(variance), eps, *walk.geometry, **walk.tile,
    )  # fmt: skip
    if sums is not None:
        sum_partials(sums, grad_bias)
