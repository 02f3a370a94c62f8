"""Sums along one axis of many tensors at once, for factored second moments."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import Kernel, cdiv
from torchweld._engine import tables
from torchweld._engine.kernels import Column, address, load_scale
from torchweld._engine.rule import NO_FLAGS, Flags
from torchweld._engine.rule_kernels import preprocess

_ROW_TILE = {"LINES": 8, "STEP": 512, "num_warps": 8}
_COLUMN_TILE = {"LINES": 32, "STEP": 128, "num_warps": 8}
_PARTIALS_TILE = {"LINES": 128, "STEP": 16, "num_warps": 4}
_FACTOR_TILE = {"ROWS": 128, "COLUMNS": 64, "num_warps": 4}
_MOST_PADDING = 4  # Tiles over smaller matrices, such as a convolution's filters, would be mostly empty.


@Kernel
def adafactor_step_line_sums_kernel(
    owners: tl.tensor,
    shapes: tl.tensor,
    column: tl.tensor,
    unscale: tl.tensor,
    clip: tl.tensor,
    sums: tl.tensor,
    ON: tl.constexpr,
    SQUARE: tl.constexpr,
    ADJACENT: tl.constexpr,
    LINES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Sums rows or columns of squared gradients, for many tensors in one launch. The squares are never stored."""
    owner = tl.load(owners + tl.program_id(0))
    shape = shapes + owner * 5
    first_program, first_line, lines = tl.load(shape), tl.load(shape + 1), tl.load(shape + 2)
    length, inner = tl.load(shape + 3), tl.load(shape + 4)
    source = address(column, owner).to(column.dtype)
    before, after = load_scale(unscale), load_scale(clip)
    line = (tl.program_id(0) - first_program) * LINES + tl.arange(0, LINES)
    # Whichever axis is adjacent in memory comes last, so that loads coalesce.
    if ADJACENT:
        starts, live, along = line[:, None] * length, line[:, None] < lines, tl.arange(0, STEP)[None, :]
        totals = tl.zeros((LINES, STEP), tl.float32)
    else:
        starts = (line // inner * (length - 1) * inner + line)[None, :]
        live, along = line[None, :] < lines, tl.arange(0, STEP)[:, None]
        totals = tl.zeros((STEP, LINES), tl.float32)
    for first in range(0, length, STEP):
        offset = first + along if ADJACENT else (first + along) * inner
        x = tl.load(source + starts + offset, mask=live & (first + along < length), other=0.0).to(tl.float32)
        if SQUARE:
            x = preprocess(x, before, after, ON)
            x *= x
        totals += x
    tl.store(sums + first_line + line, tl.sum(totals, 1 if ADJACENT else 0), mask=line < lines)


def line_sums(
    column: Column,
    shapes: Sequence[tuple[int, int, int]],
    square: bool,
    flags: Flags,
    unscale: Tensor | None,
    clip: Tensor | None,
) -> Tensor:
    tile = _ROW_TILE if all(inner == 1 for _, _, inner in shapes) else _COLUMN_TILE
    return _sum_lines(column.addresses, shapes, tile, square, flags, unscale, clip)


def _sum_lines(
    addresses: Tensor,
    shapes: Sequence[tuple[int, int, int]],
    tile: dict[str, int],
    square: bool = False,
    flags: Flags = NO_FLAGS,
    unscale: Tensor | None = None,
    clip: Tensor | None = None,
) -> Tensor:
    device = addresses.device
    lines = [outer * inner for outer, _, inner in shapes]
    programs = [cdiv(count, tile["LINES"]) for count in lines]
    firsts = zip(itertools.accumulate(programs, initial=0), itertools.accumulate(lines, initial=0), strict=True)
    table = [
        value
        for first, count, shape in zip(firsts, lines, shapes, strict=False)
        for value in (*first, count, *shape[1:])
    ]
    sums = torch.empty(sum(lines), dtype=torch.float32, device=device)
    adafactor_step_line_sums_kernel(
        sum(programs), tables.owners(programs, device), tables.integers(table, device), addresses,
        unscale, clip, sums, ON=flags, SQUARE=square, ADJACENT=tile is _ROW_TILE, **tile,
    )  # fmt: skip
    return sums


@triton.jit
def _load_tile(source: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    inside = (row < height)[:, None] & (column < width)[None, :]
    return tl.load(source + row[:, None] * width + column[None, :], mask=inside, other=0.0)


@triton.jit
def _sum_tile(tile: tl.tensor, unscale: tl.tensor, clip: tl.tensor, ON: tl.constexpr) -> tuple:
    x = preprocess(tile.to(tl.float32), load_scale(unscale), load_scale(clip), ON)
    return tl.sum(x * x, 1), tl.sum(x * x, 0)


@Kernel
def adafactor_step_tile_sums_kernel(
    owners: tl.tensor,
    shapes: tl.tensor,
    gradients: tl.tensor,
    unscale: tl.tensor,
    clip: tl.tensor,
    partials: tl.tensor,
    ON: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the rows and the columns of one tile of squared gradients, so both factors take a single read."""
    owner = tl.load(owners + tl.program_id(0))
    shape = shapes + owner * 5
    tile, height, width = (tl.program_id(0) - tl.load(shape)).to(tl.int32), tl.load(shape + 1), tl.load(shape + 2)
    down, across = tl.cdiv(height, ROWS).to(tl.int32), tl.cdiv(width, COLUMNS).to(tl.int32)
    matrix, band, strip = (tile // across // down).to(tl.int64), tile // across % down, tile % across
    row, column = band.to(tl.int64) * ROWS + tl.arange(0, ROWS), strip.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    place = address(gradients, owner) + matrix * height * width * (gradients.dtype.element_ty.primitive_bitwidth // 8)
    if (place & 15 | width & 7) == 0:
        source = tl.multiple_of(place.to(gradients.dtype), 16)
        by_row, by_column = _sum_tile(_load_tile(source, row, column, height, width // 8 * 8), unscale, clip, ON)
        tl.store(partials + tl.load(shape + 3) + (matrix * across + strip) * height + row, by_row, mask=row < height)
    else:
        # Eight rows at a time keep this rare path from setting the kernel's register count.
        by_column = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, ROWS, 8):
            few = band.to(tl.int64) * ROWS + first + tl.arange(0, 8)
            sums, more = _sum_tile(_load_tile(place.to(gradients.dtype), few, column, height, width), unscale, clip, ON)
            tl.store(partials + tl.load(shape + 3) + (matrix * across + strip) * height + few, sums, mask=few < height)
            by_column += more
    tl.store(partials + tl.load(shape + 4) + (matrix * down + band) * width + column, by_column, mask=column < width)


def factor_sums(
    column: Column, shapes: Sequence[tuple[int, int, int]], flags: Flags, unscale: Tensor | None, clip: Tensor | None
) -> tuple[Tensor, Tensor]:
    device, rows, columns = column.device, _FACTOR_TILE["ROWS"], _FACTOR_TILE["COLUMNS"]
    tiles = [count * cdiv(height, rows) * cdiv(width, columns) for count, height, width in shapes]
    if (sum(tiles) - len(tiles)) * rows * columns > _MOST_PADDING * sum(column.sizes):
        lines = [(count * height, width, 1) for count, height, width in shapes]
        by_row = _sum_lines(column.addresses, lines, _ROW_TILE, True, flags, unscale, clip)
        return by_row, _sum_lines(column.addresses, shapes, _COLUMN_TILE, True, flags, unscale, clip)
    parts = [(count, cdiv(width, columns), height) for count, height, width in shapes]
    parts += [(count, cdiv(height, rows), width) for count, height, width in shapes]
    *offsets, size = itertools.accumulate((count * length * inner for count, length, inner in parts), initial=0)
    entries = zip(itertools.accumulate(tiles, initial=0), shapes, offsets, offsets[len(shapes) :], strict=False)
    table = [value for first, shape, *starts in entries for value in (first, *shape[1:], *starts)]
    partials = torch.empty(size, dtype=torch.float32, device=device)
    adafactor_step_tile_sums_kernel(
        sum(tiles), tables.owners(tiles, device), tables.integers(table, device), column.addresses, unscale, clip,
        partials, ON=flags, **_FACTOR_TILE,
    )  # fmt: skip
    base = partials.data_ptr()
    addresses = tables.integers([base + partials.itemsize * offset for offset in offsets], device)
    sums = _sum_lines(addresses.view(partials.dtype), parts, _PARTIALS_TILE)
    row_count = sum(count * height for count, height, _ in shapes)
    return sums[:row_count], sums[row_count:]
