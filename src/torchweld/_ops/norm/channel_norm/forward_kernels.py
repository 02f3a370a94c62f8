"""The forward kernels of norms over channels: partial statistics, their merge, and the output."""

import triton
import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import load
from torchweld._core.launch import Kernel
from torchweld._ops.norm.channel_norm.walk import STAGES, coefficients, locate, op_name, suits, tile_at


@Kernel.named(lambda MEMBERS: f"{op_name(MEMBERS)}_forward_statistics_kernel")
def moments_kernel(
    input: tl.tensor,
    partials: tl.tensor,
    positions: tl.int64,
    size: tl.int64,
    units: tl.int64,
    workers: tl.int64,
    MEMBERS: tl.constexpr,
    PLANAR: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each worker's count, mean and sum of squared deviations for each channel, from one read of the input."""
    width = units * UNIT
    shape = positions, size, width
    for NARROW in tl.static_range(1 + PLANAR):
        if suits(size, NARROW, PLANAR):
            segment, worker, channel = locate(workers, width, BLOCK)
            last = tl.cdiv(positions, ROWS >> NARROW) - 1
            offset, mask, count = tile_at(last - worker, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
            x = load(input + offset, mask)
            # Squares are taken about the first tile's mean, so a large mean does not cancel the variance.
            pivot = tl.sum(x, 0)[None, :] / count
            total = tl.where(mask, x - pivot, 0.0)
            squares = total * total
            for index in tl.range(worker + workers, last + 1, workers, num_stages=STAGES):
                offset, mask, taken = tile_at(last - index, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
                deviation = tl.where(mask, load(input + offset, mask) - pivot, 0.0)
                total, squares, count = total + deviation, squares + deviation * deviation, count + taken
            offset_mean = tl.sum(total, 0)[None, :] / count
            slot = partials + (segment * workers + worker) * 3 * width + channel
            tl.store(slot, tl.zeros_like(offset_mean) + count, mask=channel < width)
            tl.store(slot + width, pivot + offset_mean, mask=channel < width)
            tl.store(
                slot + 2 * width, tl.sum(squares, 0)[None, :] - offset_mean * offset_mean * count, mask=channel < width
            )


@triton.jit
def group_members(
    first: tl.tensor,
    statistic: tl.tensor,
    statistics: tl.tensor,
    workers: tl.tensor,
    width: tl.tensor,
    MEMBERS: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """The rows of partial sums and the channels that belong to each statistic, `ROWS` at a time, with their mask."""
    item, groups = first + tl.arange(0, ROWS)[:, None], width // MEMBERS
    if BY_CHANNEL:  # Batch norm is spared a division, which would take an eighth of the time.
        row, channel = item.to(tl.int64), statistic
    else:
        row, channel = statistic // groups * workers + item // MEMBERS, statistic % groups * MEMBERS + item % MEMBERS
    return row, channel, (item < workers * MEMBERS) & (statistic < statistics)


@Kernel.named(lambda MEMBERS: f"{op_name(MEMBERS)}_forward_merge_kernel")
def merge_moments_kernel(
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    momentum: tl.float32,
    count: tl.float32,
    statistics: tl.int64,
    units: tl.int64,
    workers: tl.int64,
    MEMBERS: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges the workers' moments into each group's mean and variance, and updates the running statistics too."""
    width, statistic = units * UNIT, tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * MEMBERS, ROWS):
        row, channel, mask = group_members(first, statistic, statistics, workers, width, MEMBERS, BY_CHANNEL, ROWS)
        slot = partials + row * 3 * width + channel
        total += load(slot, mask) * load(slot + width, mask)
    mu = tl.sum(total, 0)[None, :] / count
    total, squares = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * MEMBERS, ROWS):
        row, channel, mask = group_members(first, statistic, statistics, workers, width, MEMBERS, BY_CHANNEL, ROWS)
        slot = partials + row * 3 * width + channel
        share, deviation = load(slot, mask), load(slot + width, mask) - mu
        total += share * deviation
        squares += load(slot + 2 * width, mask) + share * deviation * deviation
    mu += tl.sum(total, 0)[None, :] / count
    m2 = tl.sum(squares, 0)[None, :]
    m2, real = tl.where(m2 < 0, 0.0, m2), statistic < statistics
    tl.store(mean + statistic, mu, mask=real)
    tl.store(variance + statistic, m2 / count, mask=real)
    if running_mean is not None:
        old_mean, old_var = load(running_mean + statistic, real), load(running_var + statistic, real)
        tl.debug_barrier()  # Several threads read each value that one of them writes.
        tl.store(running_mean + statistic, old_mean * (1 - momentum) + mu * momentum, mask=real)
        tl.store(running_var + statistic, old_var * (1 - momentum) + m2 / (count - 1) * momentum, mask=real)


@Kernel.named(lambda MEMBERS, variance: f"{op_name(MEMBERS, variance is not None)}_forward_kernel")
def normalize_kernel(
    input: tl.tensor,
    residual: tl.tensor,
    keep: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    positions: tl.int64,
    size: tl.int64,
    units: tl.int64,
    workers: tl.int64,
    ACTIVATION: tl.constexpr,
    MEMBERS: tl.constexpr,
    PLANAR: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`activation((input - mu) * rstd * gamma + beta + residual)` in one pass, with the coefficients in registers."""
    width = units * UNIT
    shape = positions, size, width
    for NARROW in tl.static_range(1 + PLANAR):
        if suits(size, NARROW, PLANAR):
            segment, worker, channel = locate(workers, width, BLOCK)
            _, mu, rstd, gamma, beta = coefficients(
                (weight, bias, mean, variance), eps, segment, channel, width, MEMBERS
            )
            for index in tl.range(worker, tl.cdiv(positions, ROWS >> NARROW), workers, num_stages=STAGES):
                offset, mask, _taken = tile_at(index, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
                value = (load(input + offset, mask) - mu) * rstd * gamma + beta
                if residual is not None:
                    value += load(residual + offset, mask)
                if keep is not None:
                    value = tl.where(tl.load(keep + offset, mask=mask, other=0) != 0, value, 0.0)
                tl.store(out + offset, activate(value, ACTIVATION, out.dtype.element_ty == tl.float32)[0], mask=mask)
