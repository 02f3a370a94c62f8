"""The adapters' backward. A launch has two kinds of program, since the sums over rows would not fill the card."""

import triton
import triton.language as tl

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import keep_mask
from torchweld._core.launch import Kernel
from torchweld._ops.dense.lora.tiles import a_tile, b_tile, hidden_at, pick, store_a_gradient, thin_dot, tile_of


@triton.jit
def _sum_over_rows(
    wide: tl.tuple,
    first_column: tl.tensor,
    hidden: tl.tensor,
    which: tl.tensor,
    rows: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """A band of `dropout(wide)ᵀ @ hidden[which]`, before dropout's factor. `wide` is `(pointer, stride, width)`."""
    column, acc = first_column + tl.arange(0, COLUMNS)[None, :], tl.zeros((COLUMNS, RANKS), tl.float32)
    for first in tl.range(0, rows, ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        x = tl.load(wide[0] + column + row * wide[1], mask=(row < rows) & (column < wide[2]), other=0.0)
        if seed is not None:
            keep = keep_mask(seed, threshold, which * rows + row, first_column, wide[2], COLUMNS)
            x = tl.where(keep, x, tl.zeros_like(x))
        h = tl.load(hidden_at(hidden, which, row, rows, RANKS), mask=row < rows, other=0.0)
        acc = thin_dot(tl.trans(x), h, acc, h.dtype, PRECISION)
    return acc


@triton.jit
def _sum_b_gradient(
    grad_b: tl.tensor,
    grad: tl.tuple,
    first: tl.tensor,
    hidden: tl.tensor,
    which: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    sums = _sum_over_rows(grad, first, hidden, which, rows, None, None, RANKS, PRECISION, ROWS, COLUMNS, STAGES)
    column, rank = first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, RANKS)[None, :]
    tl.store(grad_b + column * RANK + rank, sums * scale, mask=(rank < RANK) & (column < grad[2]))


@Kernel
def lora_backward_shrink_kernel(
    grad_hidden: tl.tensor,
    grad_b: tl.tensor,
    grads: tl.tensor,
    strides: tl.tensor,
    hidden: tl.tensor,
    b: tl.tensor,
    widths: tl.tensor,
    scales: tl.tensor,
    rows: tl.int64,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    B_ROWS: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first programs find `grad @ B`, and the others the B's gradients, `gradᵀ @ hidden`."""
    dtype: tl.constexpr = hidden.dtype.element_ty
    by_rows = tl.cdiv(rows, ROWS).to(tl.int32) * len(b)
    if tl.program_id(0) < by_rows:
        which = tl.program_id(0) % len(b)
        row = (tl.program_id(0) // len(b)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        starts, own, width = pick(grads, which) + row * pick(strides, which), pick(b, which), pick(widths, which)
        acc = tl.zeros((ROWS, RANKS), tl.float32)
        for first in tl.range(0, width, COLUMNS, num_stages=STAGES):
            column = first + tl.arange(0, COLUMNS)
            grad = tl.load(starts + column[None, :], mask=(row < rows) & (column[None, :] < width), other=0.0)
            acc = thin_dot(grad, b_tile(own, column, width, RANK, RANKS), acc, dtype, PRECISION)
        tl.store(hidden_at(grad_hidden, which, row, rows, RANKS), acc * pick(scales, which), mask=row < rows)
    elif grad_b is not None:
        layer, first_column = tile_of(widths, tl.program_id(0) - by_rows, B_COLUMNS)
        _sum_b_gradient(
            pick(grad_b, layer), (pick(grads, layer), pick(strides, layer), pick(widths, layer)), first_column, hidden,
            layer, pick(scales, layer), rows, RANK, RANKS, PRECISION, B_ROWS, B_COLUMNS, STAGES,
        )  # fmt: skip


@Kernel
def lora_backward_expand_kernel(
    grad_hidden: tl.tensor,
    grad_input: tl.tensor,
    grad_a: tl.tensor,
    input: tl.tensor,
    stride: tl.tensor,
    a: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    A_ROWS: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first programs sum the A's gradients. The others add every `grad_hidden @ A` to a tile of the input's."""
    by_columns: tl.constexpr = 0 if grad_a is None else (WIDTH + A_COLUMNS - 1) // A_COLUMNS * len(a)
    if tl.program_id(0) < by_columns:
        if grad_a is not None:
            which, first_column = tl.program_id(0) % len(a), tl.program_id(0) // len(a) * A_COLUMNS
            sums = _sum_over_rows(
                (input, stride, WIDTH), first_column, grad_hidden, which, rows, seed, threshold,
                RANKS, PRECISION, A_ROWS, A_COLUMNS, STAGES,
            )  # fmt: skip
            store_a_gradient(pick(grad_a, which), sums * factor, first_column + tl.arange(0, A_COLUMNS), WIDTH, RANK)
    elif grad_input is not None:
        tile, tiles = tl.program_id(0) - by_columns, (WIDTH + COLUMNS - 1) // COLUMNS
        first, row = tile % tiles * COLUMNS, (tile // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        column = first + tl.arange(0, COLUMNS)
        at, mask = grad_input + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH)
        total, added = tl.load(at, mask=mask, other=0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
        for index in tl.static_range(len(a)):
            dh = tl.load(hidden_at(grad_hidden, index, row, rows, RANKS), mask=row < rows, other=0.0)
            weight = a_tile(a[index], column, WIDTH, RANK, RANKS).to(dh.dtype)
            if seed is None:
                added = tl.dot(dh, weight, added, input_precision=PRECISION)
            else:
                keep = keep_mask(seed, threshold, index * rows + row, first, WIDTH, COLUMNS)
                added += tl.where(keep, tl.dot(dh, weight, input_precision=PRECISION), 0.0)
        tl.store(at, total + added * factor, mask=mask)


@Kernel
def lora_backward_gate_kernel(
    grad_hidden: tl.tensor,
    grad_gated: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    grad_stride: tl.tensor,
    grad_a: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    up: tl.tensor,
    up_stride: tl.tensor,
    a: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`lora_backward_expand_kernel` for one adapter behind a gate, in one pass down a band of columns.

    The gated values are computed again in registers. Given `grad_gate`, the same pass is the gate's backward.
    """
    dtype: tl.constexpr = grad_hidden.dtype.element_ty
    first_column = tl.program_id(0) * COLUMNS
    column, sums = first_column + tl.arange(0, COLUMNS), tl.zeros((COLUMNS, RANKS), tl.float32)
    weight = a_tile(a, column, WIDTH, RANK, RANKS).to(dtype)
    for first in tl.range(0, rows, ROWS, num_stages=STAGES):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        mask, at = (row < rows) & (column[None, :] < WIDTH), row * WIDTH + column[None, :]
        x = tl.load(gate + row * gate_stride + column[None, :], mask=mask, other=0.0)
        linear = tl.load(up + row * up_stride + column[None, :], mask=mask, other=0.0)
        value, slope = activate(x.to(tl.float32), ACTIVATION, x.dtype == tl.float32)
        if rows > 0:  # The branch keeps Triton from loading straight into the product's layout, with no pipelining.
            x = (value * linear).to(x.dtype)
        dh = tl.load(hidden_at(grad_hidden, 0, row, rows, RANKS), mask=row < rows, other=0.0)
        added = tl.dot(dh, weight, input_precision=PRECISION) * factor
        if seed is not None:
            keep = keep_mask(seed, threshold, row, first_column, WIDTH, COLUMNS)
            x, added = tl.where(keep, x, tl.zeros_like(x)), tl.where(keep, added, 0.0)
        sums = thin_dot(tl.trans(x), dh, sums, dtype, PRECISION)
        if grad_gated is not None:
            total = tl.load(grad_gated + at, mask=mask, other=0.0) + added
            if grad_gate is None:
                tl.store(grad_gated + at, total, mask=mask)
            else:
                tl.store(grad_gate + row * grad_stride + column[None, :], total * linear * slope, mask=mask)
                tl.store(grad_up + row * grad_stride + column[None, :], total * value, mask=mask)
    if grad_a is not None:
        store_a_gradient(grad_a, sums * factor, column, WIDTH, RANK)
