"""The joint's kernels. Backward runs once for each input and sums over the other's axis, so it needs no atomics."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.kernels import drop, load
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.random import dropout_levels
from torchweld._core.tiling import tiling


@Kernel
def transducer_joint_forward_kernel(
    encoder: tl.tensor,
    decoder: tl.tensor,
    frames: tl.tensor,
    columns: tl.tensor,
    cells: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    length: tl.int64,
    breadth: tl.int64,
    PADDING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`dropout(activation(encoder[t] + decoder[u]))` for each cell. Only the result is written, packed if asked."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if cells is None:
        cell = tl.where(row < rows, row, -1)
    else:
        cell = tl.load(cells + row, mask=row < rows, other=-1)
    frame, sample, u = cell // breadth, cell // (length * breadth), cell % breadth
    used = (cell >= 0) & (frame % length < tl.load(frames + sample, mask=cell >= 0, other=0))
    used &= u < tl.load(columns + sample, mask=cell >= 0, other=0)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        mask = used[:, None] & (column < WIDTH)
        x = load(encoder + frame[:, None] * WIDTH + column, mask)
        x += load(decoder + (sample * breadth + u)[:, None] * WIDTH + column, mask)
        value = tl.where(mask, activate(x, ACTIVATION, out.dtype.element_ty == tl.float32)[0], 0.0)
        if seed is not None:
            value = drop(value, seed, threshold, factor, cell[:, None], first, WIDTH)
        if PADDING != 0:
            value = tl.where(used[:, None], value, PADDING)
        tl.store(out + row[:, None] * WIDTH + column, value, mask=(row < rows)[:, None] & (column < WIDTH))


@Kernel.named(lambda OWN_IS_ENCODER: f"transducer_joint_backward_{'encoder' if OWN_IS_ENCODER else 'decoder'}_kernel")
def transducer_joint_backward_kernel(
    grad_out: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    own_lengths: tl.tensor,
    other_lengths: tl.tensor,
    starts: tl.tensor,
    seed: tl.tensor,
    grad_own: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    first_row: tl.int64,
    rows: tl.int64,
    own_size: tl.int64,
    other_size: tl.int64,
    ACCUMULATE: tl.constexpr,
    OWN_IS_ENCODER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One state's gradient, summed over its cells. The activation and the mask are computed again, not stored."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    state, first_column = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    sample, place, column = state // own_size, state % own_size, first_column + tl.arange(0, BLOCK)[None, :]
    own_length, other_length = tl.load(own_lengths + sample), tl.load(other_lengths + sample)
    # This state's cells, and its rows of `grad_out`, are each evenly spaced.
    if OWN_IS_ENCODER:
        first_cell, cell_step, packed, packed_step = state * other_size, 1, place * other_length, 1
    else:
        first_cell, cell_step, packed, packed_step = sample * other_size * own_size + place, own_size, place, own_length
    if starts is None:
        start, step = first_cell - first_row, cell_step
    else:
        start, step = tl.load(starts + sample) + packed - first_row, packed_step
    low = (tl.maximum(-start, 0) + step - 1) // step
    high = tl.minimum((tl.maximum(rows - start, 0) + step - 1) // step, tl.where(place < own_length, other_length, 0))
    x = load(own + state * WIDTH + column, column < WIDTH)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(low, high, ROWS):
        index = first + tl.arange(0, ROWS)[:, None]
        mask = (index < high) & (column < WIDTH)
        grad = load(grad_out + (start + index * step) * WIDTH + column, mask)
        if seed is not None:
            grad = drop(grad, seed, threshold, factor, first_cell + index * cell_step, first_column, WIDTH)
        summed = x + load(other + (sample * other_size + index) * WIDTH + column, mask)
        total += grad * activate(summed, ACTIVATION, own.dtype.element_ty == tl.float32)[1]
    if not ACCUMULATE:
        tl.store(grad_own + state * WIDTH + column, tl.sum(total, 0)[None, :], mask=column < WIDTH)
    elif low < high:  # No other program adds to this place, so the order is fixed.
        tl.atomic_add(grad_own + state * WIDTH + column, tl.sum(total, 0)[None, :], column < WIDTH, "relaxed")


def joint_forward(
    out: Tensor,
    encoder: Tensor,
    decoder: Tensor,
    frames: Tensor,
    columns: Tensor,
    cells: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
    padding: float = 0.0,
) -> None:
    rows, tile = out.numel() // out.shape[-1], tiling(out.shape[-1], 256, 1024)
    transducer_joint_forward_kernel(
        cdiv(rows, tile["ROWS"]), *map(dense, (encoder, decoder, frames, columns, cells)), seed, out,
        *dropout_levels(p), rows, encoder.shape[1], decoder.shape[1], PADDING=padding, ACTIVATION=activation, **tile,
    )  # fmt: skip


def packed_starts(frames: Tensor, columns: Tensor) -> Tensor:
    sizes = frames * columns
    return sizes.cumsum(0) - sizes


def sum_into_states(
    grads: Sequence[Tensor | None],
    grad_out: Tensor,
    tensors: Sequence[Any],
    options: Sequence[Any],
    starts: Tensor | None,
    first_row: int | None = None,
) -> None:
    """`tensors` and `options` are `joint_backward`'s. With `first_row`, a run of rows adds to fp32 `grads`."""
    states, lengths, (activation, p) = tuple(map(dense, tensors[:2])), tuple(map(dense, tensors[2:4])), options
    width, grad_out = grad_out.shape[-1], grad_out.contiguous()
    tile = tiling(width, 256, 2048)
    for side, grad in enumerate(grads):
        if grad is not None:
            transducer_joint_backward_kernel(
                grad.numel() // width * cdiv(width, tile["BLOCK"]), grad_out, states[side], states[1 - side],
                lengths[side], lengths[1 - side], starts, tensors[4], grad, *dropout_levels(p), first_row or 0,
                grad_out.numel() // width, grad.shape[1], tensors[1 - side].shape[1],
                ACCUMULATE=first_row is not None, OWN_IS_ENCODER=side == 0, ACTIVATION=activation, **tile,
            )  # fmt: skip


def joint_backward(grads: tuple[Tensor, Tensor], grad_out: Tensor, *arguments: Any) -> None:
    starts = packed_starts(*arguments[2:4]) if grad_out.dim() == 2 else None
    sum_into_states(grads, grad_out, arguments[:5], arguments[5:], starts)
