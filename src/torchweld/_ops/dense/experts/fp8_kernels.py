"""What FP8 adds to the grouped products: sums with enough bits, the scales, and the cast of sorted rows."""

import triton
import triton.language as tl

from torchweld._core.kernels import add_product, add_tile, load
from torchweld._core.launch import Kernel
from torchweld._ops.dense.experts.operands import weight_rows
from torchweld._ops.dense.fp8.rounding_kernels import inverse, to_fp8, to_fp8_pairs
from torchweld._ops.dense.fp8.tile_kernels import store_columns

_NO_TILE = tl.constexpr(1 << 30)  # Past the end, where the copy engine gives zeros.


@triton.jit
def zero_sums(PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """A promoted step takes as many registers again as its sum, so such a tile is summed as two halves, in turn."""
    HALVES: tl.constexpr = 2 if PRECISION == "promoted" else 1
    sums: tl.tuple = ()
    for _ in tl.static_range(HALVES):
        sums = sums + (tl.zeros((ROWS, COLUMNS // HALVES), tl.float32),)
    return sums


@triton.jit
def add_products(sums: tl.tuple, left: tl.tensor, rights: tl.tuple, PRECISION: tl.constexpr) -> tuple:
    if PRECISION == "promoted":
        sums = add_tile(sums[0], tl.dot(left, rights[0])), add_tile(sums[1], tl.dot(left, rights[1]))
    else:
        sums = (add_product(sums[0], left, rights[0], PRECISION),)
    return sums


@triton.jit
def side_by_side(sums: tl.tuple) -> tl.tensor:
    total = sums[0]
    if len(sums) == 2:
        total = tl.join(total, sums[1]).permute(0, 2, 1).reshape(total.shape[0], 2 * total.shape[1])
    return total


@triton.jit
def load_tile_of_rows(by_columns: tl.tensor, start: tl.tensor, size: tl.tensor, first: tl.tensor) -> tl.tensor:
    """From column `first` on, and transposed, as the cast below wrote it. A group with no rows has no tile."""
    COLUMNS: tl.constexpr = by_columns.block_shape[1]
    ROWS: tl.constexpr = by_columns.block_shape[2]
    return by_columns.load([tl.where(size > 0, start // ROWS, _NO_TILE), first, 0]).reshape(COLUMNS, ROWS)


@triton.jit
def rescaled(
    total: tl.tensor,
    factors: tl.tuple,
    source: tl.tensor,
    size: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRED: tl.constexpr,
) -> tl.tensor:
    """A product's tile times the scales that it has: its rows', its columns', and one for each whole operand."""
    COLUMNS: tl.constexpr = total.shape[1]
    if factors[0] is not None:
        total *= load(factors[0] + source, tl.arange(0, total.shape[0]) < size)[:, None]
    if factors[1] is not None:
        column, mask = weight_rows(first, WIDTH, PAIRED, COLUMNS)
        total *= load(factors[1] + group.to(tl.int64) * WIDTH + column, mask)
    if factors[2] is not None and factors[3] is not None:
        total *= tl.load(factors[2]) * tl.load(factors[3])
    elif factors[2] is not None:
        total *= tl.load(factors[2])
    elif factors[3] is not None:
        total *= tl.load(factors[3])
    return total


@Kernel
def fp8_routed_mlp_backward_cast_kernel(
    tiles: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scale: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of sorted rows in FP8. The weights' gradients sum over rows, which the tensor cores need adjacent.

    A gather takes one block of columns for all tiles before the next, so that a token's later reads hit the L2 cache.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    if tokens is None:
        tile, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK
    else:
        most_tiles = tl.num_programs(0) // BLOCKS
        tile, first = tl.program_id(0) % most_tiles, tl.program_id(0) // most_tiles * BLOCK
    if tile >= tl.load(tiles):
        return
    start, size = tl.load(tiles + 3 * tile + 2), tl.load(tiles + 3 * tile + 3)
    column, factor = tl.max_contiguous(first + tl.arange(0, BLOCK), 8)[None, :], inverse(tl.load(scale))
    halves: tl.tuple = ()
    for half in tl.static_range(2):
        row = 2 * tl.arange(0, ROWS // 2)[:, None] + half
        source = start + row if tokens is None else tl.load(tokens + start + row, mask=row < size, other=0)
        at, mask = source.to(tl.int64) * WIDTH + column, (row < size) & (column < WIDTH)
        halves = halves + (load(values + at, mask) * factor,)
        if by_rows is not None:
            tl.store(by_rows + at, to_fp8(halves[half], by_rows, LARGEST), mask=mask)
    if by_columns is not None:
        pairs = to_fp8_pairs(halves[0], halves[1], by_columns, LARGEST)
        store_columns(by_columns + tile.to(tl.int64) * (WIDTH * ROWS), pairs, (0, first, ROWS), WIDTH)
