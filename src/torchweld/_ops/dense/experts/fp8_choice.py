"""Which experts are faster in FP8."""

import torch

from torchweld._core.cards import card_of
from torchweld._core.versions import constant_under_compile
from torchweld._ops.dense.experts.operators import has_large_tiles
from torchweld._ops.dense.fp8.api import why_not

# Quantizing the weights takes as long however few rows they multiply. On an H100 that is repaid at about 700.
FEWEST_ROWS = 1024
# As for linear layers, it is the least `width * inner / (width + inner)` at which the products repay the rows' casts.
BREAK_EVEN = 512


@constant_under_compile
def why_not_experts(device: torch.device, dtype: torch.dtype, width: int, inner: int, has_rows: bool) -> str | None:
    """Why they should not run in FP8; None if they should. `has_rows` if each gets `FEWEST_ROWS` on average."""
    reason = why_not(device, dtype, width, (inner,), BREAK_EVEN) or why_not(device, dtype, inner, (width,), BREAK_EVEN)
    if reason is None and not has_large_tiles(card_of(device)):
        return "experts have FP8 kernels only for sm_90"
    if reason is None and not has_rows:
        return f"each expert gets fewer than {FEWEST_ROWS} tokens, too few to repay quantizing its weights"
    return reason
