"""The kernel of `index_mul_2d`. Forward and backward are the same pass."""

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.kernels import load
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense
from torchweld._core.tiling import tiling

_CACHED_BYTES = 20 * 2**20


@Kernel.named(lambda sums: "index_mul_forward_kernel" if sums is None else "index_mul_backward_kernel")
def index_mul_kernel(
    values: tl.tensor,
    table: tl.tensor,
    others: tl.tensor,
    index: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    low: tl.int64,
    high: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`products = values * table[index]` and `sums[index] += values * others`, from one read of `values`.

    It takes only the indices from `low` to `high`, so that the rows which it adds to can stay in the L2 cache.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    item = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(index + item, mask=item < count, other=0, eviction_policy="evict_first").to(tl.int64)
    tl.device_assert(((row >= 0) & (row < rows)) | (item >= count), "index is out of bounds")
    found = (row >= low) & (row < high)
    own, theirs, mask = item * WIDTH + column, row * WIDTH + column, (item < count) & found & (column < WIDTH)
    # What passes only once must not push the table and the sums out of the L2 cache.
    x = tl.load(values + own, mask=mask, eviction_policy="evict_first").to(tl.float32)
    if others is not None:
        terms = x * tl.load(others + own, mask=mask, eviction_policy="evict_first")
    if table is not None:
        tl.store(products + own, x * load(table + theirs, mask), mask=mask, eviction_policy="evict_first")
    if others is not None:
        tl.atomic_add(sums + theirs, terms, mask=mask, sem="relaxed")


def _rows_at_once(values: Tensor, rows: int) -> int:
    """Rows that are hit again and again are taken a few ranges at a time, if each range then stays in the L2 cache."""
    ranges = cdiv(rows * values.shape[1] * (4 + values.itemsize), _CACHED_BYTES)
    return cdiv(rows, ranges) if 1 < ranges <= 4 and len(values) >= 4 * rows else rows


def index_mul(
    outputs: tuple[Tensor | None, Tensor | None],
    table: Tensor | None,
    values: Tensor,
    others: Tensor | None,
    index: Tensor,
    rows: int,
) -> None:
    (products, result), (count, width) = outputs, values.shape
    check_cpu_indices("index", index, rows)
    sums = None
    if result is not None and others is not None:
        sums = result.zero_() if result.dtype == torch.float32 else torch.zeros_like(result, dtype=torch.float32)
        if torch.are_deterministic_algorithms_enabled():  # Torch then sorts, where the kernel would use atomics.
            sums.index_add_(0, index, values.float() * others)
            others = None
    if width and (table is not None or others is not None):
        tile = tiling(width, 256, 2048)
        programs = cdiv(count, tile["ROWS"]) * cdiv(width, tile["BLOCK"])
        tensors = tuple(map(dense, (values, table, others, index)))
        step = rows if others is None else _rows_at_once(values, rows)
        for low in range(0, max(rows, 1), max(step, 1)):
            index_mul_kernel(
                programs, *tensors, products, sums, count, rows, low, min(low + step, rows), **tile, **WITH_ASSERTS
            )
    if result is not None and sums is not None and sums is not result:
        result.copy_(sums)
