"""Online softmax: a row's maximum and its sum of exponentials, updated one tile at a time so that no row is stored."""

import triton
import triton.language as tl

from torchweld._core.kernels import LOG2_E

# A running maximum that starts here is finite, so a row with every score masked makes no `inf - inf`.
LOWEST = tl.constexpr(-1e38)


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def reciprocal_or_zero(row_sum: tl.tensor) -> tl.tensor:
    """Correctly rounded. A row with every score masked gets zero, and so no probabilities."""
    return tl.where(row_sum == 0, 0.0, tl.div_rn(tl.full(row_sum.shape, 1.0, tl.float32), row_sum))


@triton.jit
def add_logits(row_max: tl.tensor, row_sum: tl.tensor, logits: tl.tensor, STARTS_FINITE: tl.constexpr) -> tuple:
    """Adds a tile to the running maximum and sum, which are columns. It subtracts before it scales, for accuracy."""
    new_max = tl.maximum(row_max, tl.max(logits, 1)[:, None])
    shift = new_max if STARTS_FINITE else finite_or_zero(new_max)
    rescaled = row_sum * tl.exp2((row_max - shift) * LOG2_E)
    return new_max, rescaled + tl.sum(tl.exp2((logits - shift) * LOG2_E), 1)[:, None]


@triton.jit
def exp2_scores(scores: tl.tensor, scale_log2: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """With `scale_log2 = scale * LOG2_E` and a shift in the same units, this is two instructions for each score."""
    return tl.exp2(scores * scale_log2 - shift)


@triton.jit
def add_scores(row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, scale_log2: tl.tensor) -> tuple:
    """Attention's `add_logits`, for a positive scale and a maximum that starts at `LOWEST`. Both are vectors.

    It also returns the tile's exponentials, and the factor that rescales what was summed under the old maximum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
    p, rescale = exp2_scores(scores, scale_log2, new_max[:, None]), tl.exp2(row_max - new_max)
    return new_max, row_sum * rescale + tl.sum(p, 1), p, rescale
