"""Device functions on rows of a strip. A tensor holds one value for each thread, and a row is a tuple of tensors."""

import torch
import triton
import triton.language as tl

_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Hidden from LLVM, which would pack the sums into vectors, at the cost of moves and spills."""
    if _HAS_PTX:
        result = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], tl.float32, True, 1)
    else:
        result = tl.fma(x, y, z)
    return result


@triton.jit
def prefetch_row(pointer: tl.tensor, step: tl.tensor, end: tl.tensor) -> None:
    """Calls a row into L2 with one instruction: each of the eight threads that share a sector asks for one column."""
    if _HAS_PTX:
        column = tl.arange(0, pointer.shape[0]) % 8
        address = (pointer + column.to(tl.int64) * step).to(tl.int64)
        code: tl.constexpr = "{ .reg .pred p; setp.lt.s32 p, $2, $3; @p prefetch.global.L2 [$1]; }"
        tl.inline_asm_elementwise(code, "=r,l,r,r", [address, column, end], tl.int32, False, 1)


@triton.jit
def repeat(value: tl.tensor, COUNT: tl.constexpr) -> tuple:
    values: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        values = values + (value,)
    return values


@triton.jit
def shift(rows: tl.tuple, last: tl.tuple) -> tuple:
    shifted: tl.tuple = ()
    for index in tl.static_range(1, len(rows)):
        shifted = shifted + (rows[index],)
    return shifted + (last,)


@triton.jit
def widen(row: tl.tuple) -> tuple:
    values: tl.tuple = ()
    for index in tl.static_range(len(row)):
        values = values + (row[index].to(tl.float32),)
    return values


@triton.jit
def columns_inside(left: tl.tensor, width: tl.tensor, live: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """How many of `COUNT` columns from `left` on come before the image's right edge."""
    return tl.where(live, tl.minimum(width - left, COUNT).to(tl.int32), 0)


# Loads and stores stand in plain loops, which LLVM unrolls. Unrolled by Triton they would triple its compile time.
@triton.jit
def load_row(
    pointer: tl.tensor, step: tl.tensor, end: tl.tensor, inner: tl.tensor, PADDING: tl.constexpr, COUNT: tl.constexpr
) -> tuple:
    """Zeros from column `end` on, and in the padding unless the strip is `inner`. Converting would await the loads."""
    values = repeat(tl.zeros(pointer.shape, pointer.dtype.element_ty), COUNT)
    for column in range(COUNT):
        values = shift(values, tl.load(pointer, mask=(column < end) & (inner | (column >= PADDING)), other=0.0))
        pointer += step
    return values


@triton.jit
def store_row(pointer: tl.tensor, step: tl.tensor, end: tl.tensor, values: tl.tuple) -> None:
    for column in range(len(values)):
        tl.store(pointer, values[0], mask=column < end)
        values = shift(values, values[0])
        pointer += step


@triton.jit
def load_window(pointer: tl.tensor, step: tl.tensor, WINDOW: tl.constexpr) -> tuple:
    """The rows in the order of the loads, and each row's taps in the opposite order."""
    taps = repeat(tl.zeros(pointer.shape, tl.float32), WINDOW * WINDOW)
    for _ in range(WINDOW * WINDOW):
        taps = shift(taps, tl.load(pointer))
        pointer += step
    rows: tl.tuple = ()
    for down in tl.static_range(WINDOW):
        row: tl.tuple = ()
        for across in tl.static_range(WINDOW):
            row = (taps[down * WINDOW + across],) + row
        rows = rows + (row,)
    return rows


@triton.jit
def _correlate(totals: tl.tuple, row: tl.tuple, factors: tl.tuple) -> tuple:
    """`totals[i] + sum(row[i + j] * factors[j] for j)`, for each `i`."""
    results: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        total = totals[i]
        for j in tl.static_range(len(factors)):
            total = _fma(row[i + j], factors[j], total)
        results = results + (total,)
    return results


@triton.jit
def correlate_each(totals: tl.tuple, row: tl.tuple, factors: tl.tuple) -> tuple:
    results: tl.tuple = ()
    for index in tl.static_range(len(totals)):
        results = results + (_correlate(totals[index], row, factors[index]),)
    return results


@triton.jit
def add_rows(left: tl.tuple, right: tl.tuple) -> tuple:
    sums: tl.tuple = ()
    for index in tl.static_range(len(left)):
        sums = sums + (left[index] + right[index],)
    return sums


@triton.jit
def row_sum(row: tl.tuple) -> tl.tensor:
    total = row[0]
    for index in tl.static_range(1, len(row)):
        total += row[index]
    return total
