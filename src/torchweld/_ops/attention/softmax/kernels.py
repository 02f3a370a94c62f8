"""The softmax kernels. A row that fits in registers is read once, and a longer one twice, block by block."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, drop, load
from torchweld._core.launch import Kernel, cdiv, next_power_of_2
from torchweld._core.random import dropout_levels
from torchweld._core.softmax_kernels import (
    add_logits,
    finite_or_zero,
)

_WIDEST_IN_REGISTERS = 16384


@triton.jit
def _scores(
    input: tl.tensor, mask: tl.tensor, column: tl.tensor, inside: tl.tensor, last_seen: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`input` and `mask` point at each row's start. `last_seen` is each row's last column under a causal mask."""
    seen = inside
    if last_seen is not None:
        # Whole groups of eight past the diagonal are not read, and the loads stay wide.
        inside &= column < last_seen // 8 * 8 + 8
        seen = inside & (column <= last_seen)
    x = load(input + column, inside) * scale
    if mask is not None:
        entry = tl.load(mask + column, mask=inside, other=0)
        if mask.dtype.element_ty.is_floating():
            x += entry.to(tl.float32)
        else:
            seen &= entry == 0
    return tl.where(seen, x, -float("inf"))


@triton.jit
def _store_probabilities(
    exps: tl.tensor,
    row_sum: tl.tensor,
    out: tl.tensor,
    dropped: tl.tensor,
    seed: tl.tensor,
    dropout: tl.tuple,
    place: tl.tuple,
) -> None:
    row, first, width, inside = place
    offset = row * width + first + tl.arange(0, exps.shape[1])[None, :]
    y = exps * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
    tl.store(out + offset, y, mask=inside)
    if seed is not None:
        tl.store(dropped + offset, drop(y, seed, dropout[0], dropout[1], row, first, width), mask=inside)


@Kernel
def softmax_forward_kernel(
    input: tl.tensor,
    mask: tl.tensor,
    mask_strides: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    dropped: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    heads: tl.int64,
    queries: tl.int64,
    width: tl.tensor,
    CAUSAL: tl.constexpr,
    LOOPED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Scale, mask, softmax and dropout in one pass. Under a causal mask, scores past the diagonal are not read.

    The input is `[batch, heads, queries, width]`, and a program takes some queries of one head.
    """
    tiles = tl.cdiv(queries, ROWS)
    matrix = tl.program_id(0) // tiles
    query = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    row, live = matrix * queries + query, query < queries
    input += row * width
    if mask is not None:
        mask += matrix // heads * mask_strides[0] + matrix % heads * mask_strides[1] + query * mask_strides[2]
    last_seen = tl.minimum(query, width).to(tl.int32) if CAUSAL else None
    lane, dropout = tl.arange(0, BLOCK)[None, :], (threshold, factor)
    if LOOPED:
        row_max = tl.full((ROWS, 1), -float("inf"), tl.float32)
        row_sum = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, BLOCK):
            x = _scores(input, mask, first + lane, live & (first + lane < width), last_seen, scale)
            row_max, row_sum = add_logits(row_max, row_sum, x, STARTS_FINITE=False)
        for first in range(0, width, BLOCK):
            inside = live & (first + lane < width)
            x = _scores(input, mask, first + lane, inside, last_seen, scale)
            exps = tl.exp2((x - finite_or_zero(row_max)) * LOG2_E)
            _store_probabilities(exps, row_sum, out, dropped, seed, dropout, (row, first, width, inside))
    else:
        inside = live & (lane < width)
        x = _scores(input, mask, lane, inside, last_seen, scale)
        exps = tl.exp2((x - finite_or_zero(tl.max(x, 1)[:, None])) * LOG2_E)
        _store_probabilities(exps, tl.sum(exps, 1)[:, None], out, dropped, seed, dropout, (row, 0, width, inside))


@triton.jit
def _backward_terms(
    grad_out: tl.tensor, out: tl.tensor, seed: tl.tensor, dropout: tl.tuple, place: tl.tuple, BLOCK: tl.constexpr
) -> tuple:
    row, first, width, live = place
    column = first + tl.arange(0, BLOCK)[None, :]
    offset, inside = row * width + column, live & (column < width)
    y, dy = load(out + offset, inside), load(grad_out + offset, inside)
    if seed is not None:
        dy = drop(dy, seed, dropout[0], dropout[1], row, first, width)
    return y, dy, offset, inside


@Kernel
def softmax_backward_kernel(
    grad_out: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    grad_input: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    rows: tl.int64,
    width: tl.tensor,
    LOOPED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`y * (dy - sum(y * dy)) * scale` in one pass, with dropout's mask drawn again from the seed."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, dropout = row < rows, (threshold, factor)
    if LOOPED:
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in range(0, width, BLOCK):
            y, dy, offset, inside = _backward_terms(grad_out, out, seed, dropout, (row, first, width, live), BLOCK)
            products += y * dy
        delta = tl.sum(products, 1)[:, None]
        for first in range(0, width, BLOCK):
            y, dy, offset, inside = _backward_terms(grad_out, out, seed, dropout, (row, first, width, live), BLOCK)
            tl.store(grad_input + offset, y * (dy - delta) * scale, mask=inside)
    else:
        y, dy, offset, inside = _backward_terms(grad_out, out, seed, dropout, (row, 0, width, live), BLOCK)
        tl.store(grad_input + offset, y * (dy - tl.sum(y * dy, 1)[:, None]) * scale, mask=inside)


@functools.cache
def _tiling(block: int) -> dict[str, int]:
    if block > _WIDEST_IN_REGISTERS:
        return {"LOOPED": True, "ROWS": 1, "BLOCK": 8192, "num_warps": 8}
    block = max(block, 64)
    return {"LOOPED": False, "ROWS": max(2048 // block, 1), "BLOCK": block, "num_warps": max(block // 1024, 4)}


def softmax_forward(
    outputs: tuple[Tensor, Tensor | None],
    input: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    p: float,
) -> None:
    if input.numel() == 0:
        return
    *batch, heads, queries, width = 1, 1, *input.shape
    strides = None
    if mask is not None:
        if mask.dim() == 0 or mask.shape[-1] != width or mask.stride(-1) != 1:
            mask = mask.expand(*mask.shape[:-1], width).contiguous()
        mask = mask.expand(input.shape).reshape(-1, heads, queries, width)
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
        mask = mask.view(torch.int8) if mask.dtype == torch.bool else mask
    tiling = _tiling(next_power_of_2(width))
    softmax_forward_kernel(
        math.prod(batch) * heads * cdiv(queries, tiling["ROWS"]), input.contiguous(), mask, strides, seed, *outputs,
        *dropout_levels(p), scale, heads, queries, width, CAUSAL=is_causal, **tiling,
    )  # fmt: skip


def softmax_backward(
    grad_input: Tensor, grad_out: Tensor, probabilities: Tensor, seed: Tensor | None, scale: float, p: float
) -> None:
    width = grad_out.shape[-1]
    rows, tiling = grad_out.numel() // max(width, 1), _tiling(next_power_of_2(width))
    tensors = grad_out.contiguous(), probabilities.contiguous(), seed, grad_input
    softmax_backward_kernel(cdiv(rows, tiling["ROWS"]), *tensors, *dropout_levels(p), scale, rows, width, **tiling)
