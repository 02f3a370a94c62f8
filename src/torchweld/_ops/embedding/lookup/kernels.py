"""The lookup kernels. The table's gradient is summed by the optimizers' row kernel.

Each row of a tile walks one bag, or if bags are `LONG` they all share one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load, row_offset
from torchweld._core.launch import WITH_ASSERTS, Kernel, as_rows, cdiv, dense
from torchweld._core.tiling import tiling
from torchweld._engine.in_backward import update_in_backward
from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rows import update_rows
from torchweld._engine.rule import NO_FLAGS, take_gradient
from torchweld._ops.embedding.lookup.reference import Options, place_ids


@triton.jit
def _extent(bag: tl.tensor, offsets: tl.tensor, bags: tl.tensor, count: tl.tensor, TABLES: tl.constexpr) -> tuple:
    """Where each bag's ids start, and how many it has."""
    if offsets is None:
        start, length = bag * (count // bags), tl.where(bag < bags, count // bags, 0)
    else:
        listed = bag % TABLES * (bags // TABLES) + bag // TABLES
        start = tl.load(offsets + listed, mask=bag < bags, other=0).to(tl.int64)
        end = tl.load(offsets + listed + 1, mask=bag < bags, other=0).to(tl.int64)
        valid = (start >= 0) & (start <= end) & (end <= count) & ((bag > 0) | (start == 0))
        tl.device_assert(valid, "offsets must rise from 0 to at most the count of ids")
        length = tl.where(valid, end - start, 0)
    return start, length


@Kernel
def embedding_forward_kernel(
    weight: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    winners: tl.tensor,
    stride: tl.tensor,
    total_rows: tl.int64,
    bags: tl.int64,
    count: tl.int64,
    padding: tl.int64,
    TABLES: tl.constexpr,
    MODE: tl.constexpr,
    HASHED: tl.constexpr,
    LONG: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Looks up and pools the bags of every table in one launch, and records each id's row and bag for backward."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    band, lane = (tl.program_id(0) // blocks).to(tl.int64), tl.arange(0, ROWS)[:, None]
    bag = band + tl.zeros_like(lane) if LONG else band * ROWS + lane
    first_column = tl.program_id(0) % blocks * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    if starts is None:
        first_row, size = 0, total_rows
    else:
        first_row = tl.load(starts + bag % TABLES)
        size = tl.load(starts + bag % TABLES + 1) - first_row
    if sources is None:
        start, length, longest = bag, (bag < bags).to(tl.int32), 1
    else:
        start, length = _extent(bag, offsets, bags, count, TABLES)
        longest = tl.max(length)
        if LONG:
            start, length = start + lane, length - lane
    total, seen = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.int32)
    winner = tl.full((ROWS, BLOCK), -1, tl.int64)
    for step in range(0, longest, ROWS if LONG else 1):
        item, live = start + step, length > step
        local = tl.load(ids + item, mask=live, other=0).to(tl.int64)
        if HASHED:
            local %= size
            local = tl.where(local < 0, local + size, local)
        row = first_row + local
        inside = (local >= 0) & (local < size) & (row < total_rows)
        tl.device_assert(inside | ~live, "an id is outside its table")
        learns = live & inside & (row != padding)
        read = live & inside if MODE == "take" else learns
        x = load(weight + row_offset(row, stride, WIDTH) + column, read & (column < WIDTH))
        if scales is not None:
            x *= load(scales + item, read)
        if MODE == "max":
            better = read & ((seen == 0) | (x > total) | ((x != x) & (total == total)))
            total, winner = tl.where(better, x, total), tl.where(better, item, winner)
        else:
            total += x
        seen += read.to(tl.int32)
        if first_column == 0:
            tl.store(rows + item, tl.where(learns, row, -1), mask=live)
            if sources is not None:
                tl.store(sources + item, bag, mask=live)
    writes = bag < bags
    if LONG:
        total, seen = tl.sum(total, 0)[None, :], tl.sum(seen, 0)[None, :]
        writes &= lane == 0
    if MODE == "mean":
        total = tl.div_rn(total, tl.maximum(seen, 1).to(tl.float32))
        if first_column == 0:
            tl.store(counts + bag, seen.to(tl.float32), mask=writes)
    if MODE == "max":
        tl.store(winners + bag * WIDTH + column, winner, mask=writes & (column < WIDTH))
    tl.store(out + bag * WIDTH + column, total, mask=writes & (column < WIDTH))


@Kernel
def embedding_backward_entries_kernel(
    values: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    entries: tl.tensor,
    dots: tl.tensor,
    stride: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For each id, from one read of its bag's gradient: its entry of a sparse gradient, and its scale's gradient."""
    item = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row, source = tl.load(rows + item, mask=item < count, other=-1).to(tl.int64), item
    if sources is not None:
        source = tl.load(sources + item, mask=row >= 0, other=0)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        grad = load(values + source * WIDTH + column, (row >= 0) & (column < WIDTH))
        if dots is not None:
            products += grad * load(weight + row_offset(row, stride, WIDTH) + column, (row >= 0) & (column < WIDTH))
        if entries is not None:
            if scales is not None:
                grad *= load(scales + item, row >= 0)
            tl.store(entries + item * WIDTH + column, grad, mask=(item < count) & (column < WIDTH))
    if dots is not None:
        tl.store(dots + item, tl.sum(products, 1)[:, None], mask=item < count)


def _long_tiling(width: int) -> dict[str, int]:
    return {**tiling(width, 256, 512), "num_warps": 1}


def embedding_forward(
    outputs: tuple[Any, ...],
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    starts: Tensor | None,
    scales: Tensor | None,
    *arguments: Any,
) -> None:
    options, width = Options(*arguments[:5]), weight.shape[1]
    if ids.is_cpu:  # The interpreter has no device asserts.
        place_ids(ids, offsets, starts, len(weight), options)
    if offsets is not None:  # Ids after the last bag are never visited.
        outputs[1].fill_(-1)
        outputs[2].zero_()
    tile, (table, stride) = tiling(width, 256, 2048, 4), as_rows(weight, width)
    long = options.mode in ("sum", "mean") and outputs[2] is not None and len(ids) >= tile["ROWS"] * options.bags
    if long:
        tile = _long_tiling(width)
    embedding_forward_kernel(
        cdiv(options.bags, 1 if long else tile["ROWS"]) * cdiv(width, tile["BLOCK"]), table,
        *map(dense, (ids, offsets, starts, scales)), *outputs, stride, len(weight), options.bags, len(ids),
        options.padding,
        TABLES=1 if starts is None else len(starts) - 1, MODE=options.mode, HASHED=options.hashed, LONG=long,
        **tile, **WITH_ASSERTS,
    )  # fmt: skip


def embedding_dense_gradient(grad: Tensor, *arguments: Any) -> None:
    update_rows(RowGradient(*arguments[:5]), RowUpdate(take_gradient, NO_FLAGS, grad.zero_()))


def embedding_entries(
    outputs: tuple[Tensor | None, Tensor | None],
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    weight: Tensor | None,
    *_dtypes: torch.dtype | None,
) -> None:
    tile, (table, stride) = tiling(values.shape[1], 256, 2048), as_rows(weight, values.shape[1])
    tensors = map(dense, (values, rows, sources, scales))
    embedding_backward_entries_kernel(
        cdiv(len(rows), tile["ROWS"]), *tensors, table, *outputs, stride, len(rows), **tile
    )


def embedding_update(token: Tensor, *arguments: Any) -> None:
    token.zero_()
    update_in_backward(arguments[6], RowGradient(*arguments[:5]))
