"""Device functions that move the tiles of a grouped product.

An operand is either a pointer or a descriptor for the copy engine (TMA), which moves a whole tile while the warps
multiply. A descriptor of rows is ragged: the hardware cuts each tile off at the end of its group.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices


@triton.jit
def source_rows(tokens: tl.tensor, start: tl.tensor, size: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Which rows of an operand these sorted rows read: their tokens' if it is gathered, and otherwise their own."""
    row = tl.arange(0, ROWS)
    if tokens is None:
        source = start + row
    else:
        source = tl.load(tokens + start + row, mask=row < size, other=0)
    return source


@triton.jit
def load_rows(
    values: tl.tensor,
    source: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A tile from column `first` on, with zeros after `size` rows."""
    if isinstance(values, tl.tensor):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = tl.arange(0, source.shape[0])[:, None] < size
        if WIDTH % COLUMNS:
            mask &= column < WIDTH
        tile = tl.load(values + source.to(tl.int64)[:, None] * WIDTH + column, mask=mask, other=0.0)
    else:
        outer, end, top = to_ragged_indices(start, size, 0)
        tile = values.load([outer, end, top, first])
        tile = tile.reshape(tile.shape[2], COLUMNS)
    return tile


@triton.jit
def load_columns(
    values: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """`load_rows`, transposed. Before sm_90, Triton does not prefetch a tile that is transposed after its load."""
    if isinstance(values, tl.tensor):
        row, column = tl.arange(0, ROWS)[None, :], first + tl.arange(0, COLUMNS)[:, None]
        mask = (row < size) & (column < WIDTH)
        tile = tl.load(values + (start + row).to(tl.int64) * WIDTH + column, mask=mask, other=0.0)
    else:
        tile = load_rows(values, None, start, size, first, WIDTH, COLUMNS).T
    return tile


@triton.jit
def store_rows(
    out: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    if isinstance(out, tl.tensor):
        row, column = tl.arange(0, tile.shape[0])[:, None], first + tl.arange(0, tile.shape[1])[None, :]
        tl.store(out + (start + row).to(tl.int64) * STRIDE + column, tile, mask=(row < size) & (column < WIDTH))
    else:
        outer, end, top = to_ragged_indices(start, size, 0)
        out.store([outer, end, top, first], tile.to(out.dtype).reshape(1, 1, tile.shape[0], tile.shape[1]))


@triton.jit
def weight_rows(first: tl.tensor, WIDTH: tl.constexpr, PAIRED: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """Which row of a weight gives each column of a tile, and whether there is such a row.

    A `PAIRED` tile is half gate and half up projection, so that one product gives both inputs of the activation.
    """
    lane = tl.arange(0, COLUMNS)[None, :]
    if PAIRED:
        within = first // 2 + lane % (COLUMNS // 2)
        row, mask = within + lane // (COLUMNS // 2) * (WIDTH // 2), within < WIDTH // 2
    else:
        row, mask = first + lane, first + lane < WIDTH
    return row, mask


@triton.jit
def load_weight(
    weight: tl.tensor,
    group: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PAIRED: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """A `[STEP, COLUMNS]` tile of a group's weight, which is stored as `[WIDTH, DEPTH]` unless it is `TRANSPOSED`."""
    if isinstance(weight, tl.tensor):
        column, mask = weight_rows(first, WIDTH, PAIRED, COLUMNS)
        depth = step + tl.arange(0, STEP)[:, None]
        if DEPTH % STEP:
            mask &= depth < DEPTH
        offset = depth.to(tl.int64) * WIDTH + column if TRANSPOSED else column.to(tl.int64) * DEPTH + depth
        tile = tl.load(weight + group.to(tl.int64) * WIDTH * DEPTH + offset, mask=mask, other=0.0)
    elif TRANSPOSED:
        tile = weight.load([group, step, first]).reshape(STEP, COLUMNS)
    elif PAIRED:
        tile = weight.load([group, 0, first // 2, step]).reshape(COLUMNS, STEP).T
    else:
        tile = weight.load([group, first, step]).reshape(COLUMNS, STEP).T
    return tile


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tuple:
    """The tile cut into 1, 2, 4 or 8 parts. Finishing one at a time takes fewer registers and less shared memory."""
    parts = (tile,)
    for level in tl.static_range(3):
        if (1 << level) < PARTS:
            halves: tl.tuple = ()
            for index in tl.static_range(1 << level):
                left, right = (
                    parts[index].reshape(tile.shape[0], 2, tile.shape[1] >> (level + 1)).permute(0, 2, 1).split()
                )
                halves = halves + (left, right)
            parts = halves
    return parts
