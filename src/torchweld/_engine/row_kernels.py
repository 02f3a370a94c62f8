"""The kernel that updates rows of a table. Its work is the same for any spread of ids, and it needs no atomics.

The entries are sorted by row and cut into equal spans, and each lane walks one span. A run of equal rows that lies
inside a span is summed and applied there. A span passes the sums of the runs that cross its two ends to the next level,
which is the same kernel on those far fewer entries.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv, dense, next_power_of_2
from torchweld._engine import observers
from torchweld._engine.kernels import load_scale, op_name
from torchweld._engine.rounding_kernels import nearest, stochastic_rows
from torchweld._engine.row_update import RowGradient, RowUpdate
from torchweld._engine.rule import record_type, take_gradient
from torchweld._engine.rule_kernels import compile_rule

_TILE_AREA = 512
_LONGEST_SPAN = tl.constexpr(32)


@triton.jit
def _entry(tensors: tl.tuple, item: tl.tensor, live: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    source, mask = item, live & (column < WIDTH)
    if tensors[1] is not None:
        source = tl.load(tensors[1] + item, mask=live, other=0)
    value = load(tensors[0] + source * WIDTH + column, mask)
    if tensors[2] is not None:
        value *= load(tensors[2] + item, live)
    if tensors[3] is not None:
        value = tl.where(tl.load(tensors[3] + source * WIDTH + column, mask=mask, other=-1) == item, value, 0.0)
    return value


@triton.jit
def _item(order: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    if order is None:
        item = place
    else:
        item = tl.load(order + place, mask=place < count, other=0)
    return item


def _name(RULE: Any) -> str:
    """A lookup's dense gradient is the same sum by rows, with a rule that only stores it."""
    is_gradient = RULE.fn.__name__ == take_gradient.__name__
    return "embedding_backward_rows_kernel" if is_gradient else f"{op_name(RULE)}_step_rows_kernel"


@Kernel.named(_name)
def rows_step_kernel(
    keys: tl.tensor,
    order: tl.tensor,
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    winners: tl.tensor,
    next_keys: tl.tensor,
    next_values: tl.tensor,
    tables: tl.tensor,
    step: tl.tensor,
    numbers: tl.tensor,
    unscale: tl.tensor,
    skip: tl.tensor,
    count: tl.int64,
    span: tl.int64,
    RULE: tl.constexpr,
    ON: tl.constexpr,
    RECORD: tl.constexpr,
    GAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums the sorted entries of each row and applies a rule to it. A row is read and written once, however hot."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    first_lane, first_column = (tl.program_id(0) // blocks).to(tl.int64) * ROWS, tl.program_id(0) % blocks * BLOCK
    lane, column = first_lane + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, BLOCK)[None, :]
    if skip is not None:
        count = tl.where(tl.load(skip) != 0, 0, count)
    h: tl.tuple = ()
    for index in tl.static_range(tl.constexpr(RECORD.count)):
        h = h + (tl.load(numbers + index),)
    scale, steps = load_scale(unscale) * (1 - 2 * ON.maximize), load_scale(step)

    start, head = lane * span, next_values + 2 * lane * WIDTH + column
    before = tl.load(keys + start - 1, mask=(start > 0) & (start < count), other=-1)
    key, item = tl.load(keys + start, mask=start < count, other=-1), _item(order, start, count)
    opening, closing = tl.where(key == before, key, -1), tl.full(key.shape, -1, key.dtype)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    following = tl.load(keys + start + 1, mask=start + 1 < count, other=-1)
    length = tl.minimum(span, count - first_lane * span)
    if GAPS:  # Most entries belong to other tables, and a program with none of this one's has nothing to walk.
        ahead = start + tl.arange(0, _LONGEST_SPAN)[None, :]
        length = tl.where(tl.max(tl.load(keys + ahead, mask=ahead < count, other=-1)) < 0, 0, length)
    for offset in range(length):
        # Every load of a step is issued before the first is used, and the indices a step ahead.
        ends, row = (key >= 0) & (key != following), key.to(tl.int64)
        applies = ends & (key != before)
        cell, mask = row * WIDTH + column, applies & (column < WIDTH)
        p = tl.load(tables[0] + cell, mask=mask, other=0.0)
        state: tl.tuple = ()
        for index in tl.static_range(1, len(tables)):
            if ON.rowwise:
                state = state + (load(tables[index] + row, applies),)
            else:
                state = state + (load(tables[index] + cell, mask),)
        later = tl.load(keys + start + offset + 2, mask=start + offset + 2 < count, other=-1)
        next_item = _item(order, start + offset + 1, count)
        total += _entry((values, sources, scales, winners), item, key >= 0, column, WIDTH)

        g = total * scale
        if ON.rowwise and ON.decay == "l2":
            g += RECORD(*h).weight_decay * p.to(tl.float32)
        t = steps, tl.sum(g * g, 1)[:, None] / WIDTH
        result, state = RULE(p.to(tl.float32), g, state, t, RECORD(*h), ON)
        if ON.precision == "stochastic" and p.dtype != tl.float32:
            counters = row * ((WIDTH + 7) // 8) + first_column // 8
            tl.store(tables[0] + cell, stochastic_rows(result, p.dtype, steps.to(tl.int64), counters), mask=mask)
        else:
            tl.store(tables[0] + cell, nearest(result, p.dtype), mask=mask)
        for index in tl.static_range(1, len(tables)):
            if ON.rowwise:
                tl.debug_barrier()  # Several threads read each value that one of them writes.
                tl.store(tables[index] + row, state[index - 1], mask=applies)
            else:
                tl.store(tables[index] + cell, state[index - 1], mask=mask)
        tl.store(head, total, mask=ends & (key == before) & (column < WIDTH))
        total, closing = tl.where(ends, 0.0, total), tl.where(ends, -1, key)
        key, following, item = following, later, next_item

    tl.store(head, tl.zeros_like(total), mask=(closing >= 0) & (closing == opening) & (column < WIDTH))
    tl.store(head + WIDTH, total, mask=(closing >= 0) & (column < WIDTH))
    if first_column == 0:
        tl.store(next_keys + 2 * lane, opening, mask=start < count)
        tl.store(next_keys + 2 * lane + 1, closing, mask=start < count)


def _span(count: int) -> int:
    return _LONGEST_SPAN.value if count > 2**18 else 16


def _tiling(width: int, whole_rows: bool) -> dict[str, int]:
    block = max(next_power_of_2(width), 8) if whole_rows else min(max(next_power_of_2(width), 8), 256)
    warps = min(max(block // 512, 4), 16)
    return {"WIDTH": width, "ROWS": max(_TILE_AREA // block, 1), "BLOCK": block, "num_warps": warps}


def run(gradient: RowGradient, update: RowUpdate) -> None:
    width = update.target.shape[1]
    if width == 0:
        return
    observers.note_tensors((update.target, *update.state))
    tile = _tiling(width, update.flags.rowwise)
    narrow = gradient.rows.int() if len(update.target) < 2**31 else gradient.rows  # Half as many passes of the sort.
    keys, order = narrow.sort(stable=True) if gradient.order is None else (narrow, gradient.order)
    entries: tuple[Tensor | None, ...] = order, *map(dense, gradient[1:5])
    while count := len(keys):
        span = _span(count)
        lanes = cdiv(count, span)
        next_keys, next_values = keys.new_empty(2 * lanes), keys.new_empty(2 * lanes, width, dtype=torch.float32)
        rows_step_kernel(
            cdiv(lanes, tile["ROWS"]) * cdiv(width, tile["BLOCK"]), keys, *entries, next_keys, next_values,
            (update.target, *update.state), update.step, update.numbers, update.unscale, update.skip, count, span,
            RULE=compile_rule(update.rule), ON=update.flags, RECORD=record_type(update.names),
            GAPS=gradient.order is not None, **tile,
        )  # fmt: skip
        if lanes == 1:
            return
        keys, entries = next_keys, (None, next_values, None, None, None)
