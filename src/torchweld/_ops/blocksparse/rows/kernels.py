"""The kernels along a sparse matrix's rows. A program takes eight rows of a block row, and passes over them twice."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, load
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.softmax_kernels import (
    add_logits,
    reciprocal_or_zero,
)
from torchweld._ops.blocksparse.matmul import plan
from torchweld._ops.blocksparse.matmul.layout import find_layout

_ROWS, _COLUMNS, _COPIED = tl.constexpr(8), tl.constexpr(256), tl.constexpr(1024)


@triton.jit
def _locate(bounds: tl.tensor, block_rows: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's matrix, its block row, its rows inside that, and the first and end block."""
    place = (tl.program_id(0) // (BLOCK // _ROWS)).to(tl.int64)
    block_row, row = place % block_rows, tl.program_id(0) % (BLOCK // _ROWS) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return place // block_rows, block_row, row, tl.load(bounds + block_row), tl.load(bounds + block_row + 1)


@triton.jit
def _tile(first: tl.tensor, end: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """The offsets of these rows in the blocks from `first`, those blocks, and which are before `end`."""
    lane = tl.arange(0, _COLUMNS)[None, :]
    block = (first + lane // BLOCK).to(tl.int64)
    return (block * BLOCK + row) * BLOCK + lane % BLOCK, block, block < end


@triton.jit
def _scores(
    input: tl.tensor,
    masks: tl.tensor,
    columns: tl.tensor,
    tile: tl.tuple,
    last_key: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple:
    """A tile's scores, and which of them are visible."""
    offset, block, live = tile
    visible = tl.broadcast_to(live, offset.shape)
    if masks is not None:
        visible &= tl.load(masks + offset, mask=live, other=0) != 0
    if columns is not None:
        key = tl.load(columns + block, mask=live, other=0) % WIDTH * BLOCK + tl.arange(0, _COLUMNS)[None, :] % BLOCK
        visible &= key <= last_key
    return load(input + offset, live), visible


@Kernel.named(lambda grad_out: f"block_sparse_softmax_{'forward' if grad_out is None else 'backward'}_kernel")
def block_softmax_kernel(
    out: tl.tensor,
    input: tl.tensor,
    grad_out: tl.tensor,
    masks: tl.tensor,
    columns: tl.tensor,
    bounds: tl.tensor,
    scale: tl.float32,
    prefix: tl.int64,
    blocks: tl.int64,
    block_rows: tl.int64,
    height: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Softmax over a row's stored blocks alone. The second pass finds them in the cache.

    `columns` are given if it is causal. With `grad_out`, `input` is the probabilities and `out` the gradient.
    """
    matrix, block_row, row, start, end = _locate(bounds, block_rows, BLOCK)
    base, row_sum = matrix * blocks * (BLOCK * BLOCK), tl.zeros((_ROWS, 1), tl.float32)
    if grad_out is None:
        last_key = tl.maximum(block_row % height * BLOCK + row, prefix - 1)
        row_max = tl.full((_ROWS, 1), -3.4e38, tl.float32)  # Finite, so that a hidden row makes no NaN.
        for first in range(start, end, _COLUMNS // BLOCK):
            x, visible = _scores(input + base, masks, columns, _tile(first, end, row, BLOCK), last_key, WIDTH, BLOCK)
            x = tl.where(visible, x * scale, -float("inf"))
            row_max, row_sum = add_logits(row_max, row_sum, x, STARTS_FINITE=True)
        inverse_sum = reciprocal_or_zero(row_sum)
        for first in range(start, end, _COLUMNS // BLOCK):
            tile = _tile(first, end, row, BLOCK)
            x, visible = _scores(input + base, masks, columns, tile, last_key, WIDTH, BLOCK)
            x = tl.where(visible, x * scale, -float("inf"))
            tl.store(out + base + tile[0], tl.exp2((x - row_max) * LOG2_E) * inverse_sum, mask=tile[2])
    else:
        for first in range(start, end, _COLUMNS // BLOCK):
            offset, _, live = _tile(first, end, row, BLOCK)
            row_sum += tl.sum(
                load(input + base + offset, live) * load(grad_out + base + offset, live), 1, keep_dims=True
            )
        for first in range(start, end, _COLUMNS // BLOCK):
            offset, _, live = _tile(first, end, row, BLOCK)
            ds = load(input + base + offset, live) * (load(grad_out + base + offset, live) - row_sum)
            tl.store(out + base + offset, ds * scale, mask=live)


@Kernel.named(lambda grad_out: f"block_sparse_weight_norm_{'forward' if grad_out is None else 'backward'}_kernel")
def weight_norm_kernel(
    out: tl.tensor,
    grad_gain: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    grad_out: tl.tensor,
    bounds: tl.tensor,
    eps: tl.float32,
    taps: tl.int64,
    block_rows: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Scales each output's stored weights to the length `gain`. With `grad_out`, `out` is the weight's gradient."""
    _matrix, block_row, row, start, end = _locate(bounds, block_rows, BLOCK)
    squares, dot = tl.zeros((_ROWS, 1), tl.float32), tl.zeros((_ROWS, 1), tl.float32)
    for first in range(start * taps, end * taps, _COLUMNS // BLOCK):
        offset, _, live = _tile(first, end * taps, row, BLOCK)
        w = load(weight + offset, live)
        squares += tl.sum(w * w, 1, keep_dims=True)
        if grad_out is not None:
            dot += tl.sum(w * load(grad_out + offset, live), 1, keep_dims=True)
    norm, factor = tl.sqrt_rn(tl.maximum(squares, eps)), tl.full((_ROWS, 1), 1.0, tl.float32)
    if gain is not None:
        factor = tl.load(gain + block_row * BLOCK + row).to(tl.float32)
    factor, projection = tl.div_rn(factor, norm), tl.where(squares >= eps, tl.div_rn(dot, squares), 0.0)
    if grad_gain is not None:
        tl.store(grad_gain + block_row * BLOCK + row, tl.div_rn(dot, norm))
    for first in range(start * taps, end * taps, _COLUMNS // BLOCK):
        offset, _, live = _tile(first, end * taps, row, BLOCK)
        w = load(weight + offset, live)
        if grad_out is not None:
            w = load(grad_out + offset, live) - w * projection
        tl.store(out + offset, w * factor, mask=live)


@Kernel
def block_gate_step_copy_kernel(target: tl.tensor, source: tl.tensor, gate: tl.tensor, SIZE: tl.constexpr) -> None:
    """Copies the blocks whose gate is closed, around an optimizer's step. An open block costs one scalar load."""
    parts: tl.constexpr = (SIZE + _COPIED - 1) // _COPIED
    block, element = tl.program_id(0).to(tl.int64) // parts, tl.program_id(0) % parts * _COPIED + tl.arange(0, _COPIED)
    if tl.load(gate + block) == 0:
        values = tl.load(source + block * SIZE + element, mask=element < SIZE)
        tl.store(target + block * SIZE + element, values, mask=element < SIZE)


def _launch_softmax(
    out: Tensor, tensors: tuple[Any, ...], key: str, scale: float, is_causal: bool, prefix: int
) -> None:
    layout, block = find_layout(key), out.shape[-1]
    programs = math.prod(out.shape[:-3]) * layout.grid[0] * block // _ROWS.value if out.numel() else 0
    block_softmax_kernel(
        programs, out, *map(dense, tensors), layout.coordinates(out.device)[1] if is_causal else None,
        layout._derive(plan.row_bounds, out.device), scale, prefix, layout.blocks, layout.grid[0], layout.shape[-2],
        WIDTH=layout.shape[-1] if is_causal else None, BLOCK=block,
    )  # fmt: skip


def block_softmax_forward(out: Tensor, input: Tensor, masks: Tensor | None, *options: Any) -> None:
    _launch_softmax(out, (input, None, masks), *options)


def block_softmax_backward(out: Tensor, grad_out: Tensor, probabilities: Tensor, key: str, scale: float) -> None:
    _launch_softmax(out, (probabilities, grad_out, None), key, scale, False, 0)


def block_normalize(
    outputs: tuple[Tensor, Tensor | None],
    weight: Tensor,
    gain: Tensor | None,
    grad_out: Tensor | None,
    key: str,
    eps: float,
) -> None:
    layout, block = find_layout(key), weight.shape[-1]
    weight_norm_kernel(
        layout.grid[0] * block // _ROWS.value, *outputs, dense(weight), dense(gain), dense(grad_out),
        layout._derive(plan.row_bounds, weight.device), eps, math.prod(weight.shape[1:-2]), layout.grid[0], BLOCK=block,
    )  # fmt: skip


def copy_closed_blocks(_outputs: None, target: Tensor, source: Tensor, gate: Tensor) -> None:
    size = math.prod(target.shape[1:])
    block_gate_step_copy_kernel(len(target) * cdiv(size, _COPIED.value), target, source, dense(gate), SIZE=size)
