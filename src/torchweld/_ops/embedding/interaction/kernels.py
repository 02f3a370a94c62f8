"""The dot interaction's kernels. A program multiplies one sample's vectors on tensor cores, a square tile at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv, dense, next_power_of_2
from torchweld._core.versions import matmul_takes_tf32


@triton.jit
def _vectors(
    tensors: tl.tuple, sample: tl.tensor, vector: tl.tensor, column: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A tile of the features, after the dense vector if that is apart."""
    apart: tl.constexpr = 0 if tensors[1] is None else 1
    offset = (sample * (COUNT - apart) + vector - apart) * WIDTH + column
    tile = tl.load(tensors[0] + offset, mask=(vector >= apart) & (vector < COUNT) & (column < WIDTH), other=0.0)
    if tensors[1] is not None:
        tile = tl.where(
            vector == 0, tl.load(tensors[1] + sample * WIDTH + column, mask=column < WIDTH, other=0.0), tile
        )
    return tile


@triton.jit
def _pair(high: tl.tensor, low: tl.tensor, SELF: tl.constexpr, COUNT: tl.constexpr) -> tuple:
    """A pair's place among the products, and whether it has one."""
    return high * (high - 1 + 2 * SELF) // 2 + low, (low < high + SELF) & (high < COUNT)


@Kernel
def dot_interaction_forward_kernel(
    features: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    SELF: tl.constexpr,
    PRECISION: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the dense vector and the lower triangle of a sample's Gram matrix, which is never stored whole."""
    tiles: tl.constexpr = (COUNT + TILE - 1) // TILE
    sample, band = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    high, row = band * TILE + tl.arange(0, TILE)[:, None], out + sample * OUT
    for other in range(1 if tiles == 1 else band + 1):
        low, products = other * TILE + tl.arange(0, TILE), tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            column = start + tl.arange(0, BLOCK)[None, :]
            left = _vectors((features, first), sample, high, column, COUNT, WIDTH)
            right = left if tiles == 1 else _vectors((features, first), sample, low[:, None], column, COUNT, WIDTH)
            products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION)
        place, exists = _pair(high, low[None, :], SELF, COUNT)
        tl.store(row + WIDTH + place, products, mask=exists)
    if band == 0:
        copied = features + sample * COUNT * WIDTH if first is None else first + sample * WIDTH
        for start in range(0, WIDTH, BLOCK):
            index = start + tl.arange(0, BLOCK)
            tl.store(row + index, tl.load(copied + index, mask=index < WIDTH), mask=index < WIDTH)
        padding = WIDTH + COUNT * (COUNT - 1 + 2 * SELF) // 2 + tl.arange(0, 8)
        tl.store(row + padding, 0.0, mask=padding < OUT)


@Kernel
def dot_interaction_backward_kernel(
    grad_out: tl.tensor,
    features: tl.tensor,
    first: tl.tensor,
    grad_features: tl.tensor,
    grad_first: tl.tensor,
    ADDS_COPY: tl.constexpr,
    SELF: tl.constexpr,
    PRECISION: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads the triangle's gradient as a symmetric matrix and multiplies it by the vectors, in one product."""
    tiles: tl.constexpr = (COUNT + TILE - 1) // TILE
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    sample, band = (tl.program_id(0) // (tiles * blocks)).to(tl.int64), tl.program_id(0) // blocks % tiles
    own, column = (
        band * TILE + tl.arange(0, TILE)[:, None],
        tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :],
    )
    row, total = grad_out + sample * OUT, tl.zeros((TILE, BLOCK), tl.float32)
    for start in range(0, COUNT, TILE):
        other = start + tl.arange(0, TILE)
        vectors = _vectors((features, first), sample, other[:, None], column, COUNT, WIDTH)
        place, exists = _pair(tl.maximum(own, other[None, :]), tl.minimum(own, other[None, :]), SELF, COUNT)
        weights = tl.load(row + WIDTH + place, mask=exists, other=0.0)
        total = tl.dot(weights, vectors, total, input_precision=PRECISION)
        if SELF:  # Twice the diagonal, which doubled in fp16 could overflow.
            diagonal = tl.where(own == other[None, :], weights, tl.zeros_like(weights))
            total = tl.dot(diagonal, vectors, total, input_precision=PRECISION)
    if ADDS_COPY:
        total += tl.where(own == 0, load(row + column, column < WIDTH), 0.0)
    apart: tl.constexpr = 0 if first is None else 1
    offset = (sample * (COUNT - apart) + own - apart) * WIDTH + column
    tl.store(grad_features + offset, total, mask=(own >= apart) & (own < COUNT) & (column < WIDTH))
    if first is not None:
        tl.store(grad_first + (sample + own) * WIDTH + column, total, mask=(own == 0) & (column < WIDTH))


def _constants(features: Tensor, first: Tensor | None, out: Tensor, self_interaction: bool) -> dict[str, Any]:
    count, width = features.shape[1] + (first is not None), features.shape[2]
    tile = min(max(next_power_of_2(count), 16), 128 // features.itemsize)
    block = min(max(next_power_of_2(width), 16), 256 // features.itemsize)
    precision = "tf32" if features.dtype == torch.float32 and matmul_takes_tf32() else "ieee"
    sizes = {"COUNT": count, "WIDTH": width, "OUT": out.shape[1], "TILE": tile, "BLOCK": block}
    return {
        "SELF": int(self_interaction),
        "PRECISION": precision,
        **sizes,
        "num_warps": tile * features.itemsize // 32,
        "num_stages": 2,
    }


def interaction_forward(out: Tensor, features: Tensor, first: Tensor | None, self_interaction: bool) -> None:
    sizes = _constants(features, first, out, self_interaction)
    dot_interaction_forward_kernel(
        len(out) * cdiv(sizes["COUNT"], sizes["TILE"]), features.contiguous(), dense(first), out, **sizes
    )


def interaction_backward(
    grads: tuple[Tensor, Tensor | None],
    grad_out: Tensor,
    features: Tensor,
    first: Tensor | None,
    self_interaction: bool,
    adds_copy: bool,
) -> None:
    sizes = _constants(features, first, grad_out, self_interaction)
    programs = len(features) * cdiv(sizes["COUNT"], sizes["TILE"]) * cdiv(sizes["WIDTH"], sizes["BLOCK"])
    dot_interaction_backward_kernel(
        programs, *map(dense, (grad_out, features, first)), *grads, ADDS_COPY=adds_copy, **sizes
    )
