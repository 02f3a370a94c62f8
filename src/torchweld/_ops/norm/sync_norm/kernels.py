"""Merges the ranks' reports in one launch."""

import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv

_BLOCK = 128


@Kernel
def sync_batch_norm_forward_merge_kernel(
    reports: tl.tensor,
    ranks: tl.int64,
    rank: tl.int64,
    channels: tl.int64,
    running: tl.tensor,
    running_strides: tl.tensor,
    momentum: tl.float32,
    mean_out: tl.tensor,
    variance_out: tl.tensor,
    share_out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Merges the ranks' moments by Chan's update, which sums no squares of means. Every rank gets the same bits."""
    channel = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live, width = channel < channels, 2 * channels + 1
    total, mean, m2 = (
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
        tl.zeros((BLOCK,), tl.float32),
    )
    for other in range(ranks):
        report = reports + other * width
        count = tl.load(report + 2 * channels)
        delta, share = load(report + channel, live) - mean, count / tl.maximum(total + count, 1.0)
        m2 += count * load(report + channels + channel, live) + delta * share * total * delta
        mean += delta * share
        total += count
    tl.store(mean_out + channel, mean, mask=live)
    tl.store(variance_out + channel, m2 / tl.maximum(total, 1.0), mask=live)
    own = tl.load(reports + rank * width + 2 * channels)
    tl.store(share_out + channel, own / tl.maximum(total, 1.0), mask=live)
    if running is not None:
        targets = (mean, m2 / tl.maximum(total - 1.0, 1.0))
        for index in tl.static_range(2):
            place = running[index] + channel * running_strides[index]
            moved = (1.0 - momentum) * load(place, live) + momentum * targets[index]
            tl.debug_barrier()  # Several threads may read a value that one of them writes.
            tl.store(place, moved, mask=live & (total > 0))


def merge_reports(
    outputs: tuple[Tensor, Tensor, Tensor],
    reports: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    rank: int,
    momentum: float,
) -> None:
    channels, running, strides = reports.shape[1] // 2, None, None
    if running_mean is not None and running_var is not None:
        running, strides = (running_mean, running_var), (running_mean.stride(0), running_var.stride(0))
    sync_batch_norm_forward_merge_kernel(
        cdiv(channels, _BLOCK),
        reports,
        len(reports),
        rank,
        channels,
        running,
        strides,
        momentum,
        *outputs,
        BLOCK=_BLOCK,
    )
