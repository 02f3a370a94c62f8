"""Forward's kernels. A program holds whole rows in registers, so it finds their scales in the pass that writes them.

A row is held as `PIECES` tiles of `BLOCK` columns, as in the norms' kernels.
"""

import triton
import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import drop, load
from torchweld._core.launch import Kernel
from torchweld._ops.dense.fp8.rounding_kernels import E4M3, inverse, scale_for, stacked_rows, to_fp8, turns
from torchweld._ops.norm.layer_norm.forward_kernels import as_gain, load_vector, op_name


@triton.jit
def _store_rows(
    out: tl.tensor, scales: tl.tensor, pieces: tl.tuple, row: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """The pieces must be zero past the row's end."""
    BLOCK: tl.constexpr = pieces[0].shape[1]
    largest = tl.abs(pieces[0])
    for piece in tl.static_range(1, len(pieces)):
        largest = tl.maximum(largest, tl.abs(pieces[piece]))
    scale = scale_for(tl.max(largest, 1)[:, None], E4M3)
    tl.store(scales + row, scale, mask=live)
    if out is not None:
        factor = inverse(scale)
        for piece in tl.static_range(len(pieces)):
            column = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
            rounded = to_fp8(pieces[piece] * factor, out, E4M3)
            tl.store(out + row * WIDTH + column, rounded, mask=live & (column < WIDTH))


@Kernel
def fp8_cast_forward_kernel(
    scales: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    stale: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """The rows of several matrices as one in e4m3, reading each value once. With no `out`, only their scales."""
    for turn in range(turns(tl.cdiv(rows, ROWS).to(tl.int32), stale)):
        row = (tl.program_id(0) + turn * tl.num_programs(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        source = stacked_rows(parts, starts, row, WIDTH)
        pieces: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            column = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
            pieces = pieces + (load(source + column, (row < rows) & (column < WIDTH)),)
        _store_rows(out, scales, pieces, row, row < rows, WIDTH)


def activation_name(activation: str, gated: bool) -> str:
    return f"fp8_{'gated_' * gated}{activation.partition(':')[0]}"


@Kernel.named(lambda ACTIVATION, GATED: f"{activation_name(ACTIVATION, GATED)}_forward_kernel")
def fp8_activation_forward_kernel(
    out: tl.tensor,
    scales: tl.tensor,
    hidden: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """`dropout(activation(gate) * up)` in e4m3. It never exists in 16 bits."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = hidden + row * (2 * WIDTH if GATED else WIDTH)
    pieces: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        column = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = (row < rows) & (column < WIDTH)
        value, _ = activate(load(source + column, mask), ACTIVATION, False)
        if GATED:
            value *= load(source + WIDTH + column, mask)
        elif (piece + 1) * BLOCK > WIDTH:
            value = tl.where(mask, value, 0.0)
        if seed is not None:
            value = drop(value, seed, threshold, factor, row, piece * BLOCK, WIDTH)
        pieces = pieces + (value,)
    _store_rows(out, scales, pieces, row, row < rows, WIDTH)


@triton.jit
def apply_affine(
    x_hat: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: tl.tensor, UNIT_OFFSET: tl.constexpr
) -> tl.tensor:
    if weight is not None:
        x_hat *= as_gain(load(weight + column, column < width), UNIT_OFFSET)
    if bias is not None:
        x_hat += load(bias + column, column < width)
    return x_hat


@Kernel.named(lambda CENTER, residual: f"fp8_{op_name(CENTER, 2, residual is not None)}_forward_kernel")
def fp8_norm_forward_kernel(
    out: tl.tensor,
    scales: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    input: tl.tensor,
    input_bias: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    eps: tl.float32,
    rows: tl.int64,
    CENTER: tl.constexpr,
    UNIT_OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """`norm(residual + dropout(input + input_bias))` in e4m3, with the sum and statistics that backward reads."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, live = tl.arange(0, BLOCK)[None, :], row < rows
    pieces: tl.tuple = ()
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for piece in tl.static_range(PIECES):
        column = columns + piece * BLOCK
        mask = live & (column < WIDTH)
        x = load(input + row * WIDTH + column, mask)
        if residual is not None:
            skipped = load(residual + row * WIDTH + column, mask)
            if input_bias is not None:
                x += load_vector(input_bias, column, ROWS, WIDTH).to(tl.float32)
            if seed is not None:
                x = drop(x, seed, threshold, factor, row, piece * BLOCK, WIDTH)
            x = (x + skipped).to(total.dtype.element_ty)
            tl.store(total + row * WIDTH + column, x, mask=mask)
            x = x.to(tl.float32)
        pieces = pieces + (x,)
        sums += x

    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTER:
        mean = tl.div_rn(tl.sum(sums, 1)[:, None], WIDTH * 1.0)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for piece in tl.static_range(PIECES):
        deviation = tl.where(columns + piece * BLOCK < WIDTH, pieces[piece] - mean, 0.0)
        squares += deviation * deviation
    rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] * (1.0 / WIDTH) + eps)
    tl.store(statistics + row * 2, mean, mask=live)
    tl.store(statistics + row * 2 + 1, rstd, mask=live)

    results: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        column = tl.broadcast_to(columns + piece * BLOCK, ROWS, BLOCK)  # As in `load_vector`.
        y = apply_affine((pieces[piece] - mean) * rstd, weight, bias, column, WIDTH, UNIT_OFFSET)
        results = results + (tl.where(column < WIDTH, y, 0.0),)
    _store_rows(out, scales, results, row, live, WIDTH)


@Kernel
def fp8_weights_forward_checksum_kernel(
    checksums: tl.tensor,
    stale: tl.tensor,
    parts: tl.tensor,
    starts: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Raises the flag if any row's checksum has changed. It moves a third of the bytes that quantizing does."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    source = stacked_rows(parts, starts, row, WIDTH)
    known = tl.load(checksums + row, mask=row < rows)
    sums = tl.zeros((ROWS, BLOCK), tl.uint32)
    for piece in tl.static_range(PIECES):
        column = piece * BLOCK + tl.arange(0, BLOCK)[None, :]
        values = tl.load(source + column, mask=(row < rows) & (column < WIDTH), other=0.0)
        if values.dtype == tl.float32:
            bits = values.to(tl.uint32, bitcast=True)
            bits ^= bits >> 16  # A product carries a change only upwards.
        else:
            bits = values.to(tl.uint16, bitcast=True).to(tl.uint32)
        # Each step can be undone, so a change of one value always shows.
        mixed = (bits + column.to(tl.uint32) * 0x3779B1) * 0x2C1B3C6D
        sums += mixed ^ (mixed >> 15)
    checksum = tl.sum(sums, 1)[:, None].to(tl.uint32).to(tl.int64)
    changed = (row < rows) & (checksum != known)
    tl.store(checksums + row, checksum, mask=changed)
    tl.store(stale + row * 0, 1, mask=changed)
