"""Which experts are faster in FP8."""

import torch

from torchweld._core.cards import card_of
from torchweld._core.versions import constant_under_compile
from torchweld._ops.dense.experts.operators import has_large_tiles
from torchweld._ops.dense.fp8.api import why_not

Sizes = tuple[int, int, int]  # The experts, a token's width and the inner width.

# Quantizing the weights takes as long however few rows they multiply. On an H100 that is repaid at about 700 each.
FEWEST_ROWS = 1024
# As for linear layers, the least `width * inner / (width + inner)` at which the products repay the rows' casts.
BREAK_EVEN = 400
# About 3 ms in 16 bits. With less work, the host's time for the extra launches outweighs what the GPU saves.
FEWEST_FLOPS = 2 * 10**12


@constant_under_compile
def fewest_rows(sizes: Sizes) -> int:
    """What each expert has to get, on average."""
    count, width, inner = sizes
    return max(FEWEST_ROWS, FEWEST_FLOPS // (18 * count * width * inner))


@constant_under_compile
def why_not_experts(device: torch.device, dtype: torch.dtype, sizes: Sizes, has_rows: bool) -> str | None:
    """Why they should not run in FP8; None if they should. `has_rows` says whether they get `fewest_rows`."""
    _, width, inner = sizes
    reason = why_not(device, dtype, width, (inner,), BREAK_EVEN) or why_not(device, dtype, inner, (width,), BREAK_EVEN)
    if reason is None and not has_large_tiles(card_of(device)):
        return "experts have FP8 kernels only for sm_90"
    if reason is None and not has_rows:
        return f"its experts get fewer than {fewest_rows(sizes)} tokens each, which is too few to gain"
    return reason
