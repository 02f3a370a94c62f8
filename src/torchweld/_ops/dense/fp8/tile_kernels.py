"""Backward's kernels. A program takes a tile, and writes it by rows, by columns or both, with one scale for the matrix.

A matrix "by columns" is its transpose, with zeros after the last token up to a multiple of 16.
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
    unless_fresh,
)
from torchweld._ops.dense.fp8.row_kernels import activation_name, apply_affine


@triton.jit
def _tile_count(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (tl.cdiv(rows, ROWS) * tl.cdiv(width, BLOCK)).to(tl.int32)


@triton.jit
def _locate(tile: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The tile's band of rows, its first column, and its rows and columns."""
    blocks = tl.cdiv(width, BLOCK)
    band, start = (tile // blocks).to(tl.int64), tile % blocks * BLOCK
    return band, start, band * ROWS + tl.arange(0, ROWS)[:, None], start + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _store_columns(
    out: tl.tensor, values: tl.tensor, band: tl.tensor, start: tl.tensor, rows: tl.tensor, end: tl.tensor
) -> None:
    pitch = (rows + 15) // 16 * 16
    row = band * values.shape[0] + tl.arange(0, values.shape[0])[None, :]
    column = start + tl.arange(0, values.shape[1])[:, None]
    tl.store(out + column * pitch + row, tl.trans(values), mask=(column < end) & (row < pitch))


@triton.jit
def _store_gradient(
    outs: tl.tuple, grad: tl.tensor, factor: tl.tensor, band: tl.tensor, start: tl.tensor, sizes: tl.tuple
) -> None:
    """Writes a tile of one part of a gradient. `start` and `end` count columns of the whole."""
    by_rows, by_columns, partials = outs
    rows, end, whole_width = sizes
    row = band * grad.shape[0] + tl.arange(0, grad.shape[0])[:, None]
    column = start + tl.arange(0, grad.shape[1])[None, :]
    if by_rows is not None:
        rounded = to_fp8(grad * factor, by_rows, E5M2)
        tl.store(by_rows + row * whole_width + column, rounded, mask=(row < rows) & (column < end))
    if by_columns is not None:
        _store_columns(by_columns, to_fp8(grad * factor, by_columns, E5M2), band, start, rows, end)
    if partials is not None:
        tl.store(partials + band * whole_width + column, tl.sum(grad, 0)[None, :], mask=column < end)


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
    """Stacked matrices by columns in e4m3. Given a norm's statistics it writes the norm's result, which was not kept."""
    factor = inverse(tl.load(scale))
    for tile in range(tl.program_id(0), unless_fresh(_tile_count(rows, width, ROWS, BLOCK), stale), tl.num_programs(0)):
        band, start, row, column = _locate(tile, width, ROWS, BLOCK)
        x = load(stacked_rows(parts, starts, row, width) + column, (row < rows) & (column < width))
        if statistics is not None:
            x = (x - load(statistics + row * 2, row < rows)) * load(statistics + row * 2 + 1, row < rows)
            x = tl.where(row < rows, apply_affine(x, weight, bias, column, width, UNIT_OFFSET), 0.0)
        _store_columns(out, to_fp8(x * factor, out, E4M3), band, start, rows, width)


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
    band, start, row, column = _locate(tl.num_programs(0) - 1 - tl.program_id(0), width, ROWS, BLOCK)
    values = load(grad + row * stride + column, (row < rows) & (column < width))
    _store_gradient(
        (by_rows, by_columns, partials), values, inverse(tl.load(scale)), band, first_column + start,
        (rows, first_column + width, whole_width),
    )  # fmt: skip


@triton.jit
def _activation_gradients(
    tensors: tl.tuple,
    dropout: tl.tuple,
    place: tl.tuple,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple:
    """The activation's result, the gradients of gate and up, and the scale that those need."""
    grad_out, hidden, seed = tensors
    start, row, column, rows, width = place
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
    return result, grad_gate, grad_up, scale_for(tl.max(largest), E5M2)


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
    _, _, _, needed = _activation_gradients(
        (grad_out, hidden, seed), (threshold, factor), (start, row * step, column, rows, width), ACTIVATION, GATED
    )
    raise_scale(scales, needed * headroom)
    raise_scale(scales + 1, needed * headroom)


@Kernel.named(lambda ACTIVATION, GATED: f"{activation_name(ACTIVATION, GATED)}_backward_kernel")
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
    is_repair: tl.int64,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The activation's gradient in both layouts and its result by columns: all that three products need, in one pass.

    It uses the guess in `scales[1]`, and raises `scales[0]` where that is too small. A second launch, the repair, does
    nothing if the two are still equal, and otherwise writes everything again with `scales[0]`.
    """
    guess, scale = tl.load(scales + 1), tl.load(scales + 1 - is_repair)
    tiles = tl.where((is_repair != 0) & (scale == guess), 0, _tile_count(rows, width, ROWS, BLOCK))
    outs, whole_width = (by_rows, by_columns, partials), 2 * width if GATED else width
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        band, start, row, column = _locate(tile, width, ROWS, BLOCK)
        result, grad_gate, grad_up, needed = _activation_gradients(
            (grad_out, hidden, seed), (threshold, factor), (start, row, column, rows, width), ACTIVATION, GATED
        )
        _store_gradient(outs, grad_gate, inverse(scale), band, start, (rows, width, whole_width))
        if GATED:
            _store_gradient(outs, grad_up, inverse(scale), band, width + start, (rows, whole_width, whole_width))
        if result_columns is not None:
            rounded = to_fp8(result * inverse(tl.load(result_scale)), result_columns, E4M3)
            _store_columns(result_columns, rounded, band, start, rows, width)
        if needed > scale:
            raise_scale(scales, needed)
