"""The lookup kernels. The table's gradient is summed by the optimizers' row kernel.

Each row of a tile walks one bag, or if bags are long they all share one.
"""

import functools
import itertools
from collections.abc import Sequence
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
from torchweld._ops.embedding.lookup import layout as fields
from torchweld._ops.embedding.lookup.reference import Options, place_ids

_FIRST, _SIZE, _PADDING = map(tl.constexpr, (fields.FIRST, fields.SIZE, fields.PADDING))
_TABLE, _FEATURE, _BASE, _COLUMN = map(tl.constexpr, (fields.TABLE, fields.FEATURE, fields.BASE, fields.COLUMN))
_LINE = tl.constexpr(fields.COLUMN + 1)


@triton.jit
def _extent(
    sample: tl.tensor, feature: tl.tensor, real: tl.tensor, offsets: tl.tensor, sizes: tl.tuple, FEATURES: tl.constexpr
) -> tuple:
    """Where each bag's ids start, and how many it has."""
    batch, count = sizes[0], sizes[1]
    if offsets is None:
        each = count // (batch * FEATURES)
        start, length = (sample * FEATURES + feature) * each, tl.where(real, each, 0)
    else:
        listed = feature * batch + sample
        start = tl.load(offsets + listed, mask=real, other=0).to(tl.int64)
        end = tl.load(offsets + listed + 1, mask=real, other=0).to(tl.int64)
        valid = (start >= 0) & (start <= end) & (end <= count) & ((listed > 0) | (start == 0))
        tl.device_assert(valid, "offsets must rise from 0 to at most the count of ids")
        length = tl.where(valid, end - start, 0)
    return start, length


@triton.jit
def _report(bad_line: tl.tensor, layout: tl.tensor) -> None:
    if layout is None:
        tl.device_assert(bad_line < 0, "an id is outside its table")
    else:
        line = tl.max(bad_line)
        if line >= 0:  # An assert's message is a constant, so the table's number is printed before it.
            tl.device_print("an id is outside table", tl.load(layout + line * _LINE + _TABLE))
            tl.device_assert(line < 0, "an id is outside its table, whose number is on standard output")


@triton.jit
def _look_up(
    program: tl.tensor,
    weight: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    offsets: tl.tensor,
    layout: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    winners: tl.tensor,
    sizes: tl.tuple,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT: tl.constexpr,
    MODE: tl.constexpr,
    HASHED: tl.constexpr,
    BAGS: tl.constexpr,
    FIRST_LINE: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program's share of the `MEMBERS` features whose tables are in `weight`."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    batch, total_rows, padding = sizes[0], sizes[2], sizes[3]
    band, lane = (program // blocks).to(tl.int64), tl.arange(0, ROWS)[:, None]
    index = band + tl.zeros_like(lane) if BAGS == "long" else band * ROWS + lane
    first_column, real = program % blocks * BLOCK, index < batch * MEMBERS
    column = first_column + tl.arange(0, BLOCK)[None, :]
    if offsets is None or MEMBERS == 1:
        sample, member = index // MEMBERS, index % MEMBERS
    else:  # A tile takes the bags of one feature, since their lengths are alike.
        sample, member = index % batch, tl.where(real, index // batch, 0)
    bag, line = FIRST_LINE * batch + sample * MEMBERS + member, FIRST_LINE + member
    if layout is None:
        first_row, size, padding_row = 0, total_rows, padding
    else:
        first_row, size = tl.load(layout + line * _LINE + _FIRST), tl.load(layout + line * _LINE + _SIZE)
        padding_row = tl.load(layout + line * _LINE + _PADDING)
    if MEMBERS == FEATURES:
        feature, base, place = member, 0, bag * WIDTH
    else:
        feature, base = tl.load(layout + line * _LINE + _FEATURE), tl.load(layout + line * _LINE + _BASE)
        place = sample * COLUMNS + tl.load(layout + line * _LINE + _COLUMN) * UNIT
    if BAGS == "single":
        start, length, longest = sample * FEATURES + feature, real.to(tl.int32), 1
    else:
        start, length = _extent(sample, feature, real, offsets, sizes, FEATURES)
        longest = tl.max(length)
        if BAGS == "long":
            start, length = start + lane, length - lane
    total, seen = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, 1), tl.int32)
    winner, bad_line = tl.full((ROWS, BLOCK), -1, tl.int64), tl.full((ROWS, 1), -1, tl.int32)
    for step in range(0, longest, ROWS if BAGS == "long" else 1):
        item, live = start + step, length > step
        local = tl.load(ids + item, mask=live, other=0).to(tl.int64)
        if HASHED:
            local %= size
            local = tl.where(local < 0, local + size, local)
        row = first_row + local
        inside = (local >= 0) & (local < size) & (row < total_rows)
        bad_line = tl.where(live & ~inside, line.to(tl.int32), bad_line)
        learns = live & inside & (row != padding_row)
        read = live & inside if MODE == "take" else learns
        x = load(weight + row_offset(row, stride, WIDTH) + column, read & (column < WIDTH))
        if scales is not None:
            x *= load(scales + item, read)
        if MODE == "max":
            better = read & ((seen == 0) | (x > total) | ((x != x) & (total == total)))
            total, winner = tl.where(better, x, total), tl.where(better, item, winner)
        elif MODE == "take" and BAGS != "single":
            tl.store(out + item * WIDTH + column, x, mask=live & (column < WIDTH))
        else:
            total += x
        seen += read.to(tl.int32)
        if first_column == 0:
            tl.store(rows + item, tl.where(learns, base + row, -1), mask=live)
            if sources is not None:
                tl.store(sources + item, bag, mask=live)
    if BAGS == "long":
        total, seen = tl.sum(total, 0)[None, :], tl.sum(seen, 0)[None, :]
        real &= lane == 0
    if MODE == "mean":
        total = tl.div_rn(total, tl.maximum(seen, 1).to(tl.float32))
        if first_column == 0:
            tl.store(counts + bag, seen.to(tl.float32), mask=real)
    if MODE == "max":
        tl.store(winners + place + column, winner, mask=real & (column < WIDTH))
    if MODE != "take" or BAGS == "single":
        tl.store(out + place + column, total, mask=real & (column < WIDTH))
    _report(bad_line, layout)


@Kernel
def embedding_forward_kernel(
    ids: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    offsets: tl.tensor,
    layout: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    counts: tl.tensor,
    winners: tl.tensor,
    batch: tl.int64,
    count: tl.int64,
    total_rows: tl.int64,
    padding: tl.int64,
    MODE: tl.constexpr,
    HASHED: tl.constexpr,
    BAGS: tl.constexpr,
    FEATURES: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNIT: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Looks up and pools the bags of every table in one launch, and records each id's row and bag for backward.

    Each width has its own programs, and its own copy of the code with a tile that fits it.
    """
    program = tl.program_id(0)
    for group in tl.static_range(len(weights)):
        bands = tl.cdiv(batch * GROUPS[group][1], 1 if BAGS == "long" else GROUPS[group][3])
        programs = (bands * ((GROUPS[group][2] + GROUPS[group][4] - 1) // GROUPS[group][4])).to(tl.int32)
        if len(weights) == 1 or (program >= 0) & (program < programs):
            _look_up(
                program, weights[group], stride, ids, offsets, layout, scales, out, rows, sources, counts, winners,
                (batch, count, total_rows, padding), FEATURES, COLUMNS, UNIT, MODE, HASHED, BAGS,
                GROUPS[group][0], GROUPS[group][1], GROUPS[group][2], GROUPS[group][3], GROUPS[group][4],
            )  # fmt: skip
        program -= programs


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


@functools.cache
def _plan(widths: tuple[int, ...], features: tuple[int, ...], long: bool) -> dict[str, Any]:
    """The kernel's constants. Each group is its first line of the layout, its count of features, and its tile."""
    tiles = [tiling(width, 256, 512 if long else 2048, 4) for width in widths]
    groups = zip(itertools.accumulate(features, initial=0), features, tiles, strict=False)
    return {
        "FEATURES": sum(features),
        "COLUMNS": sum(width * count for width, count in zip(widths, features, strict=True)),
        "UNIT": fields.column_unit(widths),
        "GROUPS": tuple((first, count, tile["WIDTH"], tile["ROWS"], tile["BLOCK"]) for first, count, tile in groups),
        "num_warps": 1 if long else 4,
    }


def _forward(
    outputs: tuple[Any, ...],
    weights: tuple[Any, ...],
    stride: int | None,
    features: tuple[int, ...],
    indices: tuple[Any, ...],
    options: Options,
) -> None:
    """`indices` are the ids, the offsets, the layout and the scales."""
    (ids, offsets, layout, scales), widths = map(dense, indices), tuple([weight.shape[1] for weight in weights])
    count, total_rows, batch = len(indices[0]), sum(map(len, weights)), options.bags // sum(features)
    if indices[0].is_cpu:  # The interpreter has no device asserts.
        place_ids(indices[0], offsets, layout, total_rows, options)
    if offsets is not None:  # Ids after the last bag are never visited.
        outputs[1].fill_(-1)
        outputs[0 if options.mode == "take" else 2].zero_()
    plan, bags = _plan(widths, features, False), "single" if offsets is None and count == options.bags else "short"
    if bags == "short" and options.mode != "max" and count >= plan["GROUPS"][0][3] * options.bags:
        plan, bags = _plan(widths, features, True), "long"
    programs = sum(
        cdiv(batch * members, 1 if bags == "long" else rows) * cdiv(width, block)
        for _, members, width, rows, block in plan["GROUPS"]
    )
    embedding_forward_kernel(
        programs, ids, weights, stride, offsets, layout, scales, *outputs, batch, count, total_rows, options.padding,
        MODE=options.mode, HASHED=options.hashed, BAGS=bags, **plan, **WITH_ASSERTS,
    )  # fmt: skip


def embedding_forward(outputs: tuple[Any, ...], weight: Tensor, *arguments: Any) -> None:
    (table, stride), layout = as_rows(weight, weight.shape[1]), arguments[2]
    features = 1 if layout is None else len(layout)
    _forward(outputs, (table,), stride, (features,), arguments[:4], Options(*arguments[4:9]))


def embedding_mixed_forward(outputs: tuple[Any, ...], weights: Sequence[Tensor], *arguments: Any) -> None:
    features, bags, mode, hashed, out_dtype = arguments[4:]
    options = Options(bags, mode, -1, hashed, out_dtype)
    _forward((*outputs, None), tuple(map(dense, weights)), None, tuple(features), arguments[:4], options)


def embedding_dense_gradient(grad: Tensor, *arguments: Any) -> None:
    update_rows(RowGradient(*arguments[:6]), RowUpdate(take_gradient, NO_FLAGS, grad.zero_()))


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
    update_in_backward(arguments[7], RowGradient(*arguments[:6]))
