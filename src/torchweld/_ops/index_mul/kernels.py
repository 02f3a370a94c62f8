"""The kernel of `index_mul_2d`. Forward and backward are the same pass."""

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.kernels import load
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense
from torchweld._ops.pointwise.kernels import tiling


@Kernel
def _forward(
    values: tl.tensor,
    table: tl.tensor,
    others: tl.tensor,
    index: tl.tensor,
    products: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    item = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.load(index + item, mask=item < count, other=0).to(tl.int64)
    found = (row >= 0) & (row < rows)
    tl.device_assert(found | (item >= count), "index is out of bounds")
    own, theirs, mask = item * WIDTH + column, row * WIDTH + column, (item < count) & found & (column < WIDTH)
    x = load(values + own, mask)
    if table is not None:
        tl.store(products + own, x * load(table + theirs, mask), mask=mask)
    if others is not None:
        tl.atomic_add(sums + theirs, x * load(others + own, mask), mask=mask, sem="relaxed")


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
        _forward(
            cdiv(count, tile["ROWS"]) * cdiv(width, tile["BLOCK"]), *map(dense, (values, table, others, index)),
            products, sums, count, rows, **tile, **WITH_ASSERTS,
        )  # fmt: skip
    if result is not None and sums is not None and sums is not result:
        result.copy_(sums)
