"""The backward kernels of norms over channels: partial sums, their merge, and the input's gradient."""

import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import load, load_optional
from torchweld._core.launch import Kernel
from torchweld._ops.norm.channel_norm.forward_kernels import group_members
from torchweld._ops.norm.channel_norm.walk import STAGES, coefficients, locate, op_name, suits, tile_at


@Kernel.named(lambda MEMBERS, variance: f"{op_name(MEMBERS, variance is not None)}_backward_reduce_kernel")
def gradient_sums_kernel(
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
    """Each worker's sums of `dy` and `dy * x_hat` for each channel. The activation's gradient is applied on the way."""
    width = units * UNIT
    shape = positions, size, width
    for NARROW in tl.static_range(1 + PLANAR):
        if suits(size, NARROW, PLANAR):
            segment, worker, channel = locate(workers, width, BLOCK)
            _, mu, rstd, gamma, beta = coefficients(
                (weight, bias, mean, variance), eps, segment, channel, width, MEMBERS
            )
            total, product = (
                tl.zeros((ROWS >> NARROW, BLOCK), tl.float32),
                tl.zeros((ROWS >> NARROW, BLOCK), tl.float32),
            )
            last = tl.cdiv(positions, ROWS >> NARROW) - 1
            for index in tl.range(worker, last + 1, workers, num_stages=STAGES):
                offset, mask, _taken = tile_at(last - index, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
                x_hat = tl.where(mask, (load(input + offset, mask) - mu) * rstd, 0.0)
                slope = activate(x_hat * gamma + beta, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
                grad = load(grad_out + offset, mask) * slope
                if out is not None:
                    grad = tl.where(load(out + offset, mask) <= 0, 0.0, grad)
                    tl.store(masked + offset, grad, mask=mask)
                total, product = total + grad, product + grad * x_hat
            slot = partials + (segment * workers + worker) * width + channel
            tl.store(slot, tl.sum(total, 0)[None, :], mask=channel < width)
            tl.store(slot + rows * width, tl.sum(product, 0)[None, :], mask=channel < width)


@Kernel.named(lambda MEMBERS: f"{op_name(MEMBERS)}_backward_merge_kernel")
def merge_gradient_sums_kernel(
    partials: tl.tensor,
    rows: tl.int64,
    weight: tl.tensor,
    grad_means: tl.tensor,
    grad_bias: tl.tensor,
    grad_weight: tl.tensor,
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
    """Merges the workers' sums into each group's means of `dy` and `dy * x_hat`, where `dy` includes the weight.

    Where a group is all of one channel, its sums are also the bias's and the weight's gradients.
    """
    width, statistic = units * UNIT, tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total, product = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, workers * MEMBERS, ROWS):
        row, channel, mask = group_members(first, statistic, statistics, workers, width, MEMBERS, BY_CHANNEL, ROWS)
        gamma = 1.0 if MEMBERS == 1 else load_optional(weight, channel, mask, 1.0)
        total += load(partials + row * width + channel, mask) * gamma
        product += load(partials + (rows + row) * width + channel, mask) * gamma
    totals, products, real = tl.sum(total, 0)[None, :], tl.sum(product, 0)[None, :], statistic < statistics
    if grad_bias is not None:
        tl.store(grad_bias + statistic, totals, mask=real)
    if grad_weight is not None:
        tl.store(grad_weight + statistic, products, mask=real)
    own_channel = statistic if BY_CHANNEL else statistic % width
    last_gamma = load_optional(weight, own_channel, real, 1.0) if MEMBERS == 1 else 1.0
    tl.store(grad_means + statistic, totals * last_gamma / count, mask=real)
    tl.store(grad_means + statistics + statistic, products * last_gamma / count, mask=real)


@Kernel.named(lambda MEMBERS, variance: f"{op_name(MEMBERS, variance is not None)}_backward_kernel")
def input_gradient_kernel(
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
    """`dx = (dy - mean(dy) - x_hat * mean(dy * x_hat)) * rstd` in one pass, recomputing the activation's slope."""
    width = units * UNIT
    shape = positions, size, width
    for NARROW in tl.static_range(1 + PLANAR):
        if suits(size, NARROW, PLANAR):
            segment, worker, channel = locate(workers, width, BLOCK)
            group, mu, rstd, gamma, beta = coefficients(
                (weight, bias, mean, variance), eps, segment, channel, width, MEMBERS
            )
            grad_mean = load_optional(grad_means, group, channel < width, 0.0)
            product_mean = load_optional(grad_means, statistics + group, channel < width, 0.0)
            for index in tl.range(worker, tl.cdiv(positions, ROWS >> NARROW), workers, num_stages=STAGES):
                offset, mask, _taken = tile_at(index, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
                x_hat = (load(input + offset, mask) - mu) * rstd
                slope = activate(x_hat * gamma + beta, ACTIVATION, grad_out.dtype.element_ty == tl.float32)[1]
                grad = load(grad_out + offset, mask) * slope * gamma
                if grad_means is not None:
                    grad -= grad_mean + x_hat * product_mean
                tl.store(grad_input + offset, grad * rstd, mask=mask)


def frozen_op_name(variance: object) -> str:
    return "conv_epilogue" if variance is None else "frozen_batch_norm"


@Kernel.named(lambda variance: f"{frozen_op_name(variance)}_backward_kernel")
def frozen_backward_kernel(
    grad_out: tl.tensor,
    out: tl.tensor,
    keep: tl.tensor,
    grad_input: tl.tensor,
    masked: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    variance: tl.tensor,
    eps: tl.float32,
    positions: tl.int64,
    size: tl.int64,
    units: tl.int64,
    workers: tl.int64,
    PLANAR: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With constant statistics, one pass gives the input's, the residual's and the bias's gradients."""
    width = units * UNIT
    shape = positions, size, width
    for NARROW in tl.static_range(1 + PLANAR):
        if suits(size, NARROW, PLANAR):
            segment, worker, channel = locate(workers, width, BLOCK)
            _, _mu, rstd, gamma, _beta = coefficients((weight, None, None, variance), eps, segment, channel, width, 1)
            total = tl.zeros((ROWS >> NARROW, BLOCK), tl.float32)
            for index in tl.range(worker, tl.cdiv(positions, ROWS >> NARROW), workers, num_stages=STAGES):
                offset, mask, _taken = tile_at(index, segment, channel, shape, NARROW, PLANAR, ROWS >> NARROW)
                grad = load(grad_out + offset, mask)
                if out is not None:
                    grad = tl.where(load(out + offset, mask) <= 0, 0.0, grad)
                if keep is not None:
                    grad = tl.where(tl.load(keep + offset, mask=mask, other=0) != 0, grad, 0.0)
                if masked is not None:
                    tl.store(masked + offset, grad, mask=mask)
                if grad_input is not None:
                    tl.store(grad_input + offset, grad * (gamma * rstd), mask=mask)
                total += grad
            if sums is not None:
                tl.store(sums + worker * width + channel, tl.sum(total, 0)[None, :], mask=channel < width)
