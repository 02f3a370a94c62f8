"""Backward's kernels. A program takes a tile, and writes it by rows, by columns or both, with one scale for the matrix.

A matrix "by columns" is its transpose, with zeros after the last token up to a multiple of 16. A tile is held as two,
its even rows and its odd ones. Neighbours in the transpose are then rounded by one instruction and move as 16 bits,
which the hardware can transpose. Moving single bytes is slower, and CUDA 12.8's assembler miscompiles it.
"""

import triton
import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import drop, load
from torchweld._core.launch import Kernel
from torchweld._ops.dense.fp8.rounding_kernels import (
    E4M3,
    E5M2,
    inverse,
    raise_scale,
    scale_for,
    stacked_rows,
    to_fp8,
    to_fp8_pairs,
    turns,
)
from torchweld._ops.dense.fp8.row_kernels import activation_name, apply_affine


@triton.jit
def _tile_count(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (tl.cdiv(rows, ROWS) * tl.cdiv(width, BLOCK)).to(tl.int32)


@triton.jit
def _locate(tile: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The tile's band of rows, its first column, and its rows and columns. A thread takes eight adjacent columns."""
    blocks = tl.cdiv(width, BLOCK)
    band, start = (tile // blocks).to(tl.int64), tile % blocks * BLOCK
    column = tl.max_contiguous(start + tl.arange(0, BLOCK), 8)
    return band, start, band * ROWS + tl.arange(0, ROWS)[:, None], column[None, :]


@triton.jit
def store_columns(out: tl.tensor, pairs: tl.tensor, place: tl.tuple, end: tl.tensor) -> None:
    band, start, rows = place
    pitch = (rows + 15) // 16 * 8
    pair = band * pairs.shape[0] + tl.arange(0, pairs.shape[0])[None, :]
    column = start + tl.arange(0, pairs.shape[1])[:, None]
    mask = (column < end) & (pair < pitch)
    tl.store(out.to(tl.pointer_type(tl.int16)) + column * pitch + pair, tl.trans(pairs), mask=mask)


@triton.jit
def _store_rows(
    outs: tl.tuple, halves: tl.tuple, factor: tl.tensor, place: tl.tuple, end: tl.tensor, whole_width: tl.tensor
) -> tl.tensor:
    """Writes a tile of one part of a gradient by rows, and its sums. Returns the pairs for `store_columns`.

    Its first column and `end` count columns of the whole.
    """
    by_rows, by_columns, partials = outs
    band, start, rows = place
    pair = band * halves[0].shape[0] + tl.arange(0, halves[0].shape[0])[:, None]
    column = tl.max_contiguous(start + tl.arange(0, halves[0].shape[1]), 8)[None, :]
    if by_rows is not None:
        for half in tl.static_range(2):
            row, rounded = 2 * pair + half, to_fp8(halves[half] * factor, by_rows, E5M2)
            tl.store(by_rows + row * whole_width + column, rounded, mask=(row < rows) & (column < end))
    pairs = 0
    if by_columns is not None:
        pairs = to_fp8_pairs(halves[0] * factor, halves[1] * factor, by_columns, E5M2)
    if partials is not None:
        tl.store(partials + band * whole_width + column, tl.sum(halves[0] + halves[1], 0)[None, :], mask=column < end)
    return pairs


@Kernel.named(lambda statistics: f"fp8_{'cast' if statistics is None else 'norm'}_backward_columns_kernel")
def fp8_columns_kernel(
    out: tl.tensor,
    scale: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    stale: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    rows: tl.int64,
    UNIT_OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Stacked matrices by columns in e4m3. Given a norm's statistics, it writes the norm's result."""
    for turn in range(turns(_tile_count(rows, width, ROWS, BLOCK), stale)):
        band, start, pair, column = _locate(tl.program_id(0) + turn * tl.num_programs(0), width, ROWS // 2, BLOCK)
        halves: tl.tuple = ()
        for half in tl.static_range(2):
            row = 2 * pair + half
            x = load(stacked_rows(parts, starts, row, width) + column, (row < rows) & (column < width))
            if statistics is not None:
                x = (x - load(statistics + row * 2, row < rows)) * load(statistics + row * 2 + 1, row < rows)
                x = apply_affine(x, weight, bias, column, width, UNIT_OFFSET)
                if bias is not None:
                    x = tl.where(row < rows, x, 0.0)
            halves = halves + (x,)
        factor = inverse(tl.load(scale))
        store_columns(out, to_fp8_pairs(halves[0] * factor, halves[1] * factor, out, E4M3), (band, start, rows), width)


@Kernel
def fp8_cast_backward_maximum_kernel(
    scale: tl.tensor,
    grad: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Raises the scale to fit this gradient, much of which then waits in the L2 cache for the cast."""
    _, _, row, column = _locate(tl.program_id(0), width, ROWS, BLOCK)
    values = load(grad + row * stride + column, (row < rows) & (column < width))
    raise_scale(scale, scale_for(tl.max(tl.abs(values)), E5M2))


@Kernel
def fp8_cast_backward_kernel(
    scale: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    partials: tl.tensor,
    grad: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    first_column: tl.tensor,
    whole_width: tl.tensor,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One part of a gradient in e5m2, in both layouts, and the bias's gradient from the unrounded values.

    It starts at the end, which the pass before it read last.
    """
    band, start, pair, column = _locate(tl.num_programs(0) - 1 - tl.program_id(0), width, ROWS // 2, BLOCK)
    even = load(grad + 2 * pair * stride + column, (2 * pair < rows) & (column < width))
    odd = load(grad + (2 * pair + 1) * stride + column, (2 * pair + 1 < rows) & (column < width))
    place, end = (band, first_column + start, rows), first_column + width
    pairs = _store_rows((by_rows, by_columns, partials), (even, odd), inverse(tl.load(scale)), place, end, whole_width)
    if by_columns is not None:
        store_columns(by_columns, pairs, place, end)


@triton.jit
def _activation_gradients(
    tensors: tl.tuple,
    dropout: tl.tuple,
    row: tl.tensor,
    place: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple:
    """The activation's result, the gradients of gate and up, and the larger magnitude of those two."""
    grad_out, hidden, seed = tensors
    start, column, rows, width = place
    mask = (row < rows) & (column < width)
    source = hidden + row * (2 * width if GATED else width) + column
    grad, gate = load(grad_out + row * width + column, mask), load(source, mask)
    if GATED:
        up = load(source + width, mask)
    value, slope = activate(gate, ACTIVATION, False)
    if seed is not None:
        kept = drop(tl.full(grad.shape, 1.0, tl.float32), seed, dropout[0], dropout[1], row, start, width)
        value, slope = value * kept, slope * kept
    if GATED:
        result, grad_gate, grad_up = value * up, grad * up * slope, grad * value
        largest = tl.maximum(tl.abs(grad_gate), tl.abs(grad_up))
    else:
        result, grad_gate, grad_up = tl.where(mask, value, 0.0), grad * slope, grad
        largest = tl.abs(grad_gate)
    return result, grad_gate, grad_up, largest


@Kernel.named(lambda ACTIVATION, GATED: f"{activation_name(ACTIVATION, GATED)}_backward_maximum_kernel")
def fp8_activation_backward_maximum_kernel(
    scales: tl.tensor,
    grad_out: tl.tensor,
    hidden: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    width: tl.tensor,
    rows: tl.int64,
    step: tl.int64,
    headroom: tl.float32,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Guesses the gradient's scale from every `step`th row, and leaves the guess in both places of `scales`."""
    _, start, row, column = _locate(tl.program_id(0), width, ROWS, BLOCK)
    _, _, _, largest = _activation_gradients(
        (grad_out, hidden, seed), (threshold, factor), row * step, (start, column, rows, width), ACTIVATION, GATED
    )
    guess = scale_for(tl.max(largest), E5M2) * headroom
    raise_scale(scales, guess)
    raise_scale(scales + 1, guess)


def _backward_name(ACTIVATION: str, GATED: bool, REPAIR: bool) -> str:
    return f"{activation_name(ACTIVATION, GATED)}_backward{'_repair' * REPAIR}_kernel"


@Kernel.named(_backward_name)
def fp8_activation_backward_kernel(
    scales: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    partials: tl.tensor,
    result_columns: tl.tensor,
    result_scale: tl.tensor,
    grad_out: tl.tensor,
    hidden: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    width: tl.tensor,
    rows: tl.int64,
    REPAIR: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The activation's gradient in both layouts and its result by columns: all that three products need, in one pass.

    It uses the guess in `scales[1]`, and raises `scales[0]` where that is too small. A second launch, the `REPAIR`,
    does nothing if the two are still equal, and otherwise writes everything again with `scales[0]`.
    """
    scale, count = tl.load(scales + 1), 1
    if REPAIR:
        guess, scale = scale, tl.load(scales)
        tiles = tl.where(scale == guess, 0, _tile_count(rows, width, ROWS, BLOCK))
        count = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))
    outs, whole_width = (by_rows, by_columns, partials), 2 * width if GATED else width
    grad_factor = inverse(scale)
    if result_columns is not None:
        result_factor = inverse(tl.load(result_scale))
    for turn in range(count):
        band, start, pair, column = _locate(tl.program_id(0) + turn * tl.num_programs(0), width, ROWS // 2, BLOCK)
        place = start, column, rows, width
        even = _activation_gradients((grad_out, hidden, seed), (threshold, factor), 2 * pair, place, ACTIVATION, GATED)
        odd = _activation_gradients(
            (grad_out, hidden, seed), (threshold, factor), 2 * pair + 1, place, ACTIVATION, GATED
        )
        # Everything is rounded before the first transpose, which frees the registers that held it in fp32.
        largest = tl.maximum(even[3], odd[3])
        if result_columns is not None:
            results = to_fp8_pairs(even[0] * result_factor, odd[0] * result_factor, result_columns, E4M3)
        gate_place, up_place = (band, start, rows), (band, width + start, rows)
        gates = _store_rows(outs, (even[1], odd[1]), grad_factor, gate_place, width, whole_width)
        if GATED:
            ups = _store_rows(outs, (even[2], odd[2]), grad_factor, up_place, whole_width, whole_width)
        if by_columns is not None:
            store_columns(by_columns, gates, gate_place, width)
            if GATED:
                store_columns(by_columns, ups, up_place, whole_width)
        if result_columns is not None:
            store_columns(result_columns, results, gate_place, width)
        if not REPAIR:
            needed = scale_for(tl.max(largest), E5M2)
            if needed > scale:
                raise_scale(scales, needed)
