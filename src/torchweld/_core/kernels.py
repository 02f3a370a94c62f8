"""Device functions, and the column sums, that several families share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import Kernel, as_rows, cdiv
from torchweld._core.random import PHILOX_ROUNDS
from torchweld._core.tiling import tiling

LOG2_E = tl.constexpr(1.4426950408889634)
_ROUNDS = tl.constexpr(PHILOX_ROUNDS)


@triton.jit
def random_bits(seed: tl.tensor, counter: tl.tensor, stream: tl.constexpr) -> tl.tensor:
    """Eight 16-bit random values for each int64 counter, in a new trailing `[2, 2, 2]`."""
    low = counter.to(tl.uint32)
    zero = low * 0
    a, b, c, d = tl.philox(seed, low, (counter >> 32).to(tl.uint32), zero + stream, zero, _ROUNDS)
    words = tl.join(tl.join(a, c), tl.join(b, d))
    return tl.join(words & 0xFFFF, words >> 16).to(tl.int32)


@triton.jit
def keep_mask(
    seed: tl.tensor,
    threshold: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What dropout keeps of a tile of a matrix. `row` is an int64 column vector, and `first_column` a multiple of 8."""
    group = first_column // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    bits = random_bits(tl.load(seed), row * ((width + 7) // 8) + group, 0)
    return tl.reshape(bits, row.shape[0], COLUMNS) >= threshold.to(tl.int32)


@triton.jit
def drop(
    values: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    factor: tl.tensor,
    row: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    return tl.where(keep_mask(seed, threshold, row, first_column, width, values.shape[1]), values * factor, 0.0)


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads as fp32, with zeros where the mask is off."""
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def load_optional(values: tl.tensor, index: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    """Loads as fp32, with `DEFAULT` where the mask is off, or everywhere if there are no values."""
    if values is None:
        result = tl.full(index.shape, DEFAULT, tl.float32)
    else:
        result = tl.load(values + index, mask=mask, other=DEFAULT).to(tl.float32)
    return result


@triton.jit
def add_tile(total: tl.tensor, product: tl.tensor) -> tl.tensor:
    """`total + product`. With a plain `+`, Triton would make the product go on from `total`, in one long chain."""
    return tl.fma(product, tl.full(total.shape, 1.0, tl.float32), total)


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + left @ right`, for a long sum. In fp32, one chain of additions would be less accurate than cuBLAS."""
    if left.dtype == tl.float32 and PRECISION == "ieee":
        total = add_tile(total, tl.dot(left, right, input_precision="ieee"))
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def row_offset(row: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where a row starts, for a stride from `as_rows`."""
    if stride is None:
        offset = row * WIDTH
    else:
        offset = row * stride
    return offset


@triton.jit
def decode_counts(encoded: tl.tuple) -> tuple:
    """Undoes `encode_counts`."""
    counts: tl.tuple = ()
    for index in tl.static_range(len(encoded)):
        counts = counts + ((encoded[index] >> 1) - 1,)
    return counts


@triton.jit
def load_scalars(table: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """Adjacent values of a table. Loaded a step ahead as scalars, they leave the tiles' loads free to be pipelined."""
    values: tl.tuple = ()
    for index in tl.static_range(COUNT):
        values = values + (tl.load(table + index),)
    return values


@triton.jit
def select(values: tl.tuple, which: tl.tensor, FIRST: tl.constexpr, EVERY: tl.constexpr) -> tl.tensor:
    """`values[FIRST + EVERY * which]`."""
    chosen = values[FIRST] + tl.zeros(which.shape, tl.int32)
    for index in tl.static_range(FIRST + EVERY, len(values), EVERY):
        chosen = tl.where(which == (index - FIRST) // EVERY, values[index], chosen)
    return chosen


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the exponential form cancels, so the Taylor series takes over.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 2.0 / (1.0 + tl.exp2(x * (-2.0 * LOG2_E))) - 1.0)


@Kernel.named(lambda OP: f"{OP}_backward_sums_kernel")
def sum_partials_kernel(
    partials: tl.tensor,
    outs: tl.tensor,
    count: tl.int64,
    OP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the partial column sums that an op's backward left, for all of its parameters in one launch."""
    which = tl.program_id(0) % len(outs)
    column = (tl.program_id(0) // len(outs)).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += load(partials + (which * count + row) * WIDTH + column, (row < count) & (column < WIDTH))
    sums = tl.sum(total, 0)
    for index in tl.static_range(len(outs)):
        if which == index:
            tl.store(outs[index] + column, sums, mask=column < WIDTH)


def sum_partials(op: str, partials: Tensor, *outs: Tensor) -> None:
    """Finishes the column sums of `op`: `outs[i] = partials[i].sum(0)`. The order is fixed, so it is repeatable."""
    _, count, width = partials.shape
    if count > 4096:  # One program per column block would leave most of the GPU idle.
        partials, count = partials.sum(1), 1
    rows, block = (256, 16) if width <= 8192 else (64, 64)
    sum_partials_kernel(
        len(outs) * cdiv(width, block), partials, outs, count, OP=op, WIDTH=width, ROWS=rows, BLOCK=block
    )


@Kernel
def bias_backward_kernel(
    values: tl.tensor,
    stride: tl.tensor,
    partials: tl.tensor,
    rows: tl.int64,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums a band of rows. A program takes `STEPS` tiles, so that writing its partial sums is a small share."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    band = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in tl.range(STEPS, num_stages=3):
        row = (band * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        sums += load(
            values + row_offset(row, stride, WIDTH) + column[None, :], (row < rows) & (column[None, :] < WIDTH)
        )
    tl.store(partials + band * WIDTH + column, tl.sum(sums, 0), mask=column < WIDTH)


def column_sums(out: Tensor, values: Tensor, _dtype: torch.dtype) -> None:
    if (width := out.numel()) == 0:
        return
    rows, tile, steps = values.numel() // width, tiling(width, 64, 2048, 8), 4
    bands = cdiv(rows, tile["ROWS"] * steps)
    partials = values.new_empty(1, bands, width, dtype=torch.float32)
    bias_backward_kernel(
        bands * cdiv(width, tile["BLOCK"]), *as_rows(values, width), partials, rows, STEPS=steps, **tile
    )
    sum_partials("bias", partials, out)
