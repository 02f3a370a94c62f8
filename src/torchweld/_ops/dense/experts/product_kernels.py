"""The grouped products, with the gather and the gate inside them.

Programs take tiles in turn from a table on the device. With `FLATTEN` there are only as many programs as the card
runs at once, and each loads its next tile's operands while it finishes this one.
"""

import triton
import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import load
from torchweld._core.launch import Kernel
from torchweld._ops.dense.experts.fp8_kernels import add_products, load_tile_of_rows, rescaled, side_by_side, zero_sums
from torchweld._ops.dense.experts.operands import (
    column_parts,
    load_columns,
    load_rows,
    load_weight,
    source_rows,
    store_rows,
)
from torchweld._ops.dense.fp8.rounding_kernels import E4M3, E5M2, raise_scale, scale_for

_BAND = tl.constexpr(8)


@triton.jit
def _in_bands(index: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    """Walks a grid of tiles in bands of rows, so that the tiles in progress share their operands in L2."""
    top = index // (_BAND * WIDTH) * _BAND
    within, band = index - top * WIDTH, tl.minimum(height - top, _BAND)
    return top + within % band, within // band


@triton.jit
def _rows_of(table: tl.tensor, entry: tl.tensor) -> tuple:
    """An entry's first row, and its number of rows."""
    return tl.load(table + 3 * entry + 1), tl.load(table + 3 * entry + 2)


@triton.jit
def _multiply_tile(
    tiles: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    factors: tl.tuple,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PAIRED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> tuple:
    """A tile of `input[tokens] @ weight[group]ᵀ`, its group, its first row, its number of rows and its first column."""
    tile, block = _in_bands(index, count, (WIDTH + COLUMNS - 1) // COLUMNS)
    group = tl.load(tiles + 1 + 3 * tile)
    start, size = _rows_of(tiles + 1, tile)
    source, first = source_rows(tokens, start, size, ROWS), block * COLUMNS
    sums = zero_sums(PRECISION, ROWS, COLUMNS)
    EACH: tl.constexpr = COLUMNS // len(sums)
    for step in range(0, DEPTH, STEP):
        left = load_rows(input, source, start, size, step, DEPTH, STEP)
        rights: tl.tuple = ()
        for half in tl.static_range(len(sums)):
            column = first + half * EACH
            rights += (load_weight(weight, group, column, step, WIDTH, DEPTH, TRANSPOSED, PAIRED, EACH, STEP),)
        sums = add_products(sums, left, rights, PRECISION)
    total = rescaled(side_by_side(sums), factors, source, size, group, first, WIDTH, PAIRED)
    return total, group, start, size, first


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tuple:
    """The gated value, and its derivatives by `gate` and by `up`. The clamps keep a NaN, as torch's do."""
    if LIMIT is not None:
        gate_passes, up_passes = gate <= LIMIT, tl.abs(up) <= LIMIT
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    value, slope = activate(gate * ALPHA, ACTIVATION, PRECISE)
    value *= 1 / ALPHA
    if UP_OFFSET != 0:
        up += UP_OFFSET
    by_gate, by_up = slope * up, value
    if LIMIT is not None:
        by_gate, by_up = tl.where(gate_passes, by_gate, 0.0), tl.where(up_passes, by_up, 0.0)
    return value * up, by_gate, by_up


@Kernel.named(lambda NAME: f"{NAME}_kernel")
def grouped_product_kernel(
    tiles: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    NAME: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Multiplies each group of rows by its own weight, all in one launch and with no padding in memory."""
    count = tl.load(tiles)
    for index in tl.range(tl.program_id(0), count * tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0), flatten=FLATTEN):
        total, group, start, size, first = _multiply_tile(
            tiles, index, count, None, input, weight, factors,
            WIDTH, DEPTH, TRANSPOSED, False, PRECISION, ROWS, COLUMNS, STEP,
        )  # fmt: skip
        parts = column_parts(total, PARTS)
        for part in tl.static_range(PARTS):
            values, left = parts[part], first + part * (COLUMNS // PARTS)
            if bias is not None:
                column = left + tl.arange(0, COLUMNS // PARTS)
                values += load(bias + group.to(tl.int64) * WIDTH + column, column < WIDTH)[None, :]
            store_rows(out, values, start, size, left, WIDTH, WIDTH)


@Kernel.named(lambda hidden_scale: f"{'fp8_' * (hidden_scale is not None)}routed_mlp_forward_gate_kernel")
def routed_mlp_forward_gate_kernel(
    tiles: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    input: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    factors: tl.tensor,
    hidden_scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """The first product, which gathers its rows as it loads them and applies the gate before it stores them.

    It applies the routing weights too, since these rows are narrower than the second product's, and nothing then
    needs that product's result in backward. `gates` and `ups` keep the gate's inputs for backward. In FP8 it raises
    `hidden_scale` to fit the rows as they are stored.
    """
    HALF: tl.constexpr = WIDTH // 2
    BLOCK: tl.constexpr = COLUMNS // 2 // PARTS
    count, largest = tl.load(tiles), tl.zeros((ROWS,), tl.float32)
    for index in tl.range(tl.program_id(0), count * tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0), flatten=FLATTEN):
        total, group, start, size, first = _multiply_tile(
            tiles, index, count, tokens, input, weight, factors,
            WIDTH, DEPTH, TRANSPOSED, not INTERLEAVED, PRECISION, ROWS, COLUMNS, STEP,
        )  # fmt: skip
        row = tl.arange(0, ROWS)
        scale = load(scales + start + row, row < size)[:, None]
        halves = total.reshape(ROWS, COLUMNS // 2, 2).split() if INTERLEAVED else column_parts(total, 2)
        gate_parts, up_parts = column_parts(halves[0], PARTS), column_parts(halves[1], PARTS)
        for part in tl.static_range(PARTS):
            gate, up, left = gate_parts[part], up_parts[part], first // 2 + part * BLOCK
            if bias is not None:
                column = left + tl.arange(0, BLOCK)
                at = bias + group.to(tl.int64) * WIDTH + (2 * column if INTERLEAVED else column)
                gate += load(at, column < HALF)[None, :]
                up += load(at + (1 if INTERLEAVED else HALF), column < HALF)[None, :]
            if gates is not None:
                store_rows(gates, gate, start, size, left, HALF, HALF)
                store_rows(ups, up, start, size, left, HALF, HALF)
            value, _, _ = _gate(gate, up, ACTIVATION, ALPHA, LIMIT, UP_OFFSET, input.dtype.element_ty == tl.float32)
            store_rows(hidden, value * scale, start, size, left, HALF, HALF)
            if hidden_scale is not None:
                largest = tl.maximum(largest, tl.max(tl.abs(value * scale), 1))
    if hidden_scale is not None:
        raise_scale(hidden_scale, scale_for(tl.max(largest).to(hidden.dtype).to(tl.float32), E4M3))


@Kernel.named(lambda grad_scale: f"{'fp8_' * (grad_scale is not None)}routed_mlp_backward_gate_kernel")
def routed_mlp_backward_gate_kernel(
    tiles: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,
    grad_out: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    grad_gates: tl.tensor,
    grad_ups: tl.tensor,
    partials: tl.tensor,
    factors: tl.tensor,
    grad_scale: tl.tensor,
    rows: tl.int64,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """Takes the gathered gradient through the second product and the gate, with no trip to memory between them.

    Each tile also leaves its part of the routing weights' gradient. Without `grad_ups`, `grad_gates` gets both
    gradients, interleaved. In FP8 it raises `grad_scale` to fit them.
    """
    BLOCK: tl.constexpr = COLUMNS // PARTS
    count, largest = tl.load(tiles), tl.zeros((ROWS,), tl.float32)
    for index in tl.range(tl.program_id(0), count * tl.cdiv(WIDTH, COLUMNS), tl.num_programs(0), flatten=FLATTEN):
        total, _, start, size, first = _multiply_tile(
            tiles, index, count, tokens, grad_out, weight, factors,
            WIDTH, DEPTH, TRANSPOSED, False, PRECISION, ROWS, COLUMNS, STEP,
        )  # fmt: skip
        row = tl.arange(0, ROWS)
        scale = load(scales + start + row, row < size)[:, None]
        parts, grad_weight = column_parts(total, PARTS), tl.zeros((ROWS,), tl.float32)
        for part in tl.static_range(PARTS):
            left = first + part * BLOCK
            at = (start + row).to(tl.int64)[:, None] * WIDTH + left + tl.arange(0, BLOCK)[None, :]
            mask = (row[:, None] < size) & (left + tl.arange(0, BLOCK)[None, :] < WIDTH)
            gate, up = load(gates + at, mask), load(ups + at, mask)
            value, by_gate, by_up = _gate(
                gate, up, ACTIVATION, ALPHA, LIMIT, UP_OFFSET, grad_out.dtype.element_ty == tl.float32
            )
            grad_weight += tl.sum(parts[part] * value, 1)
            grad = parts[part] * scale
            if grad_ups is None:
                both = tl.interleave(grad * by_gate, grad * by_up)
                store_rows(grad_gates, both, start, size, 2 * left, 2 * WIDTH, 2 * WIDTH)
            else:
                store_rows(grad_gates, grad * by_gate, start, size, left, WIDTH, 2 * WIDTH)
                store_rows(grad_ups, grad * by_up, start, size, left, WIDTH, 2 * WIDTH)
            if grad_scale is not None:
                largest = tl.maximum(largest, tl.max(tl.maximum(tl.abs(grad * by_gate), tl.abs(grad * by_up)), 1))
        tl.store(partials + first // COLUMNS * rows + start + row, grad_weight, mask=row < size)
    if grad_scale is not None:
        raise_scale(grad_scale, scale_for(tl.max(largest).to(grad_gates.dtype).to(tl.float32), E5M2))


@Kernel.named(lambda NAME: f"{NAME}_kernel")
def weight_gradient_kernel(
    groups: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    NAME: tl.constexpr,
    GROUPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`leftᵀ @ right` over each group's rows.

    These sums are short and differ in length, which Triton cannot flatten, so all of a program's tiles share one loop
    here. Its steps divide only by constants, and read the table a step ahead. Programs take tiles back and forth, from
    the largest group down, so that their shares are even.
    """
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    EACH: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    TILES: tl.constexpr = GROUPS * EACH
    programs, steps = tl.num_programs(0), 0
    jump = 2 * (programs - tl.program_id(0)) - 1
    for base in range(0, tl.cdiv(TILES, programs), 128):
        turn = base + tl.arange(0, 128).to(tl.int64)
        own = turn // 2 * 2 * programs + tl.program_id(0) + turn % 2 * jump
        sizes = tl.load(groups + 3 * (own // EACH) + 2, mask=own < TILES, other=0)
        steps += tl.sum(tl.where(own < TILES, tl.maximum(tl.cdiv(sizes, STEP), 1), 0))
    index = tl.program_id(0)
    start, size = _rows_of(groups, index // EACH)
    next_start, next_size = _rows_of(groups, tl.minimum(index + jump, TILES - 1) // EACH)
    sums = zero_sums(PRECISION, ROWS, COLUMNS)
    if factors is not None:
        factor = tl.load(factors[0]) * tl.load(factors[1])
    for _ in range(steps):
        rank, within = index // EACH, index % EACH
        top, first = (within // (BAND * ACROSS) * BAND + within % BAND) * ROWS, within // BAND % ACROSS * COLUMNS
        if factors is None:
            a = load_columns(left, start, size, top, HEIGHT, ROWS, STEP)
            b: tl.tuple = (load_rows(right, source_rows(None, start, size, STEP), start, size, first, WIDTH, COLUMNS),)
        else:
            a = load_tile_of_rows(left, start, size, top)
            b = (
                load_tile_of_rows(right, start, size, first).T,
                load_tile_of_rows(right, start, size, first + COLUMNS // 2).T,
            )
        is_last = size <= STEP
        start, size = tl.where(is_last, next_start, start + STEP), tl.where(is_last, next_size, size - STEP)
        index, jump = tl.where(is_last, index + jump, index), tl.where(is_last, 2 * programs - jump, jump)
        next_start, next_size = _rows_of(groups, tl.minimum(index + jump, TILES - 1) // EACH)
        sums = add_products(sums, a, b, PRECISION)
        if is_last:
            total = side_by_side(sums)
            if factors is not None:
                total *= factor
            group, parts = tl.load(groups + 3 * rank), column_parts(total, PARTS)
            for part in tl.static_range(PARTS):
                column = first + part * (COLUMNS // PARTS)
                if isinstance(out, tl.tensor):
                    matrix = out + group.to(tl.int64) * HEIGHT * WIDTH
                    store_rows(matrix, parts[part], top, HEIGHT - top, column, WIDTH, WIDTH)
                else:
                    out.store([group, top, column], parts[part].to(out.dtype).reshape(1, ROWS, COLUMNS // PARTS))
            sums = zero_sums(PRECISION, ROWS, COLUMNS)
