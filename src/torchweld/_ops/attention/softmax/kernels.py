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
def _finite_or_zero(peak: tl.tensor) -> tl.tensor:
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _store_probabilities(
    weights: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    dropped: tl.tensor,
    seed: tl.tensor,
    levels: tl.tuple,
    place: tl.tuple,
) -> None:
    row, first, width, inside = place
    offset = row * width + first + tl.arange(0, weights.shape[1])[None, :]
    y = weights * tl.where(total == 0, 0.0, 1.0 / total)
    tl.store(out + offset, y, mask=inside)
    if seed is not None:
        tl.store(dropped + offset, drop(y, seed, levels[0], levels[1], row, first, width), mask=inside)


@Kernel
def _forward(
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
    """The input is `[batch, heads, queries, width]`, and a program takes some queries of one head."""
    tiles = tl.cdiv(queries, ROWS)
    matrix = tl.program_id(0) // tiles
    query = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    row, live = matrix * queries + query, query < queries
    input += row * width
    if mask is not None:
        mask += matrix // heads * mask_strides[0] + matrix % heads * mask_strides[1] + query * mask_strides[2]
    last_seen = tl.minimum(query, width).to(tl.int32) if CAUSAL else None
    lane, levels = tl.arange(0, BLOCK)[None, :], (threshold, factor)
    if LOOPED:
        peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, width, BLOCK):
            x = _scores(input, mask, first + lane, live & (first + lane < width), last_seen, scale)
            higher = tl.maximum(peak, tl.max(x, 1)[:, None])
            base = _finite_or_zero(higher)
            total = total * tl.exp2((peak - base) * LOG2_E) + tl.sum(tl.exp2((x - base) * LOG2_E), 1)[:, None]
            peak = higher
        for first in range(0, width, BLOCK):
            inside = live & (first + lane < width)
            x = _scores(input, mask, first + lane, inside, last_seen, scale)
            weights = tl.exp2((x - _finite_or_zero(peak)) * LOG2_E)
            _store_probabilities(weights, total, out, dropped, seed, levels, (row, first, width, inside))
    else:
        inside = live & (lane < width)
        x = _scores(input, mask, lane, inside, last_seen, scale)
        weights = tl.exp2((x - _finite_or_zero(tl.max(x, 1)[:, None])) * LOG2_E)
        _store_probabilities(weights, tl.sum(weights, 1)[:, None], out, dropped, seed, levels, (row, 0, width, inside))


@triton.jit
def _backward_terms(
    grad_out: tl.tensor, out: tl.tensor, seed: tl.tensor, levels: tl.tuple, place: tl.tuple, BLOCK: tl.constexpr
) -> tuple:
    row, first, width, live = place
    column = first + tl.arange(0, BLOCK)[None, :]
    offset, inside = row * width + column, live & (column < width)
    y, slope = load(out + offset, inside), load(grad_out + offset, inside)
    if seed is not None:
        slope = drop(slope, seed, levels[0], levels[1], row, first, width)
    return y, slope, offset, inside


@Kernel
def _backward(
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
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, levels = row < rows, (threshold, factor)
    if LOOPED:
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in range(0, width, BLOCK):
            y, slope, offset, inside = _backward_terms(grad_out, out, seed, levels, (row, first, width, live), BLOCK)
            products += y * slope
        mean = tl.sum(products, 1)[:, None]
        for first in range(0, width, BLOCK):
            y, slope, offset, inside = _backward_terms(grad_out, out, seed, levels, (row, first, width, live), BLOCK)
            tl.store(grad_input + offset, y * (slope - mean) * scale, mask=inside)
    else:
        y, slope, offset, inside = _backward_terms(grad_out, out, seed, levels, (row, 0, width, live), BLOCK)
        tl.store(grad_input + offset, y * (slope - tl.sum(y * slope, 1)[:, None]) * scale, mask=inside)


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
    _forward(
        math.prod(batch) * heads * cdiv(queries, tiling["ROWS"]), input.contiguous(), mask, strides, seed, *outputs,
        *dropout_levels(p), scale, heads, queries, width, CAUSAL=is_causal, **tiling,
    )  # fmt: skip


def softmax_backward(
    grad_input: Tensor, grad_out: Tensor, probabilities: Tensor, seed: Tensor | None, scale: float, p: float
) -> None:
    width = grad_out.shape[-1]
    rows, tiling = grad_out.numel() // max(width, 1), _tiling(next_power_of_2(width))
    tensors = grad_out.contiguous(), probabilities.contiguous(), seed, grad_input
    _backward(cdiv(rows, tiling["ROWS"]), *tensors, *dropout_levels(p), scale, rows, width, **tiling)
