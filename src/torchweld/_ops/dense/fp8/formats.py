"""The two FP8 formats, and how their scales are chosen. A stored value times its scale is the value meant.

No scale comes from an earlier call. Forward gives each token and each row of a weight its own, from that row's largest
magnitude. Backward sums over tokens and over a weight's rows, so there each matrix has one scale.
"""

import torch
from torch import Tensor

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {dtype: torch.finfo(dtype).max for dtype in (VALUES, GRADIENTS)}
# A tensor of zeros still gets a scale whose inverse is finite.
SMALLEST_MAXIMUM = 1e-30
# FP8 products take sizes in multiples of this.
ALIGNMENT = 16
# A row is held in registers.
WIDEST = 65536

# Finding the maximum of an activation's gradient would read three large tensors twice. Its scale is guessed from some
# rows instead, with room above, and the rare tensor that exceeds the guess is written again with its exact scale.
# e5m2 spans 2^30, of which this gives up at most 2^8.
HEADROOM = 256
SAMPLED_FROM = 1 << 24  # Values.
_SAMPLE_STEP = 61  # A prime, so that the sample meets all positions of a sequence.


def sample_step(values: int) -> int:
    """The distance between the rows that are measured. With 1, the scale is exact and needs no headroom."""
    return _SAMPLE_STEP if values >= SAMPLED_FROM else 1


def matrix_scale(row_scales: Tensor) -> Tensor:
    return row_scales.amax() if row_scales.shape[0] else row_scales.new_ones(size=())


def padded(count: int) -> int:
    return (count + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
