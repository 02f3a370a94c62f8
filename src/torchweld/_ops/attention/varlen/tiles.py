"""Where an attention program works, and how it reads, multiplies and writes tiles.

A tensor is `(pointer, batch stride, token stride, head stride)`. The queries and the keys each have `(bounds, tokens)`.
Without bounds the sequences lie along the batch, and each has `tokens` tokens.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.launch import next_power_of_2


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """A packed or a batched tensor as a kernel takes it. It is copied unless its last axis is adjacent."""
    strides = tensor.stride()
    if strides[-1] != 1:
        return strided(tensor.clone(memory_format=torch.contiguous_format))
    return (tensor, strides[0], strides[2], strides[1]) if len(strides) == 4 else (tensor, 0, strides[0], strides[1])


def slab_width(size: int, itemsize: int) -> int:
    """How much of a head one program writes."""
    return min(max(next_power_of_2(size), 16), 512 // itemsize if size <= 256 else 64)


@triton.jit
def _span(bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tuple:
    """A sequence's start and length, kept inside the tensor. The tokens after the last sequence count as one more."""
    start = tl.minimum(tl.maximum(tl.load(bounds + sequence).to(tl.int64), 0), tokens)
    end = tl.minimum(tl.load(bounds + tl.minimum(sequence + 1, sequences)).to(tl.int64), tokens)
    return start, tl.maximum(tl.where(sequence < sequences, end, tokens) - start, 0).to(tl.int32)


@triton.jit
def locate(
    own: tl.tuple, other: tl.tuple, sequences: tl.tensor, TILE: tl.constexpr, HEADS: tl.constexpr, SLABS: tl.constexpr
) -> tuple:
    """This program's batch item, head, slab and first token, and its sequence's start and length on both sides.

    Packed sequence `s` owns the tiles from `start // TILE + s`, which leaves it enough with no length on the host.
    """
    slab, place = tl.program_id(0) % SLABS, tl.program_id(0) // SLABS
    if own[0] is None:
        length, other_length = own[1].to(tl.int32), other[1].to(tl.int32)
        tiles = (length + TILE - 1) // TILE
        item, head, first = (place // tiles // HEADS).to(tl.int64), place // tiles % HEADS, place % tiles * TILE
        start, other_start = item * 0, item * 0
    else:
        tiles = tl.num_programs(0) // (HEADS * SLABS)
        item, head, tile = sequences * 0, place // tiles, place % tiles
        low, high = sequences * 0, sequences + 1
        while high - low > 1:
            middle = (low + high) // 2
            reached = tl.load(own[0] + middle) // TILE + middle <= tile
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
        start, length = _span(own[0], low, sequences, own[1])
        other_start, other_length = _span(other[0], low, sequences, other[1])
        first = (tl.maximum(tile - start // TILE - low, 0) * TILE).to(tl.int32)
        other_length = tl.where((low < sequences) & (first < length), other_length, 0)
    return item, head, slab, first, start, length, other_start, other_length


@triton.jit
def rows_of(tensor: tl.tuple, item: tl.tensor, start: tl.tensor, head: tl.tensor) -> tuple:
    """One head of one sequence, as `(pointer, token stride)`."""
    return tensor[0] + item * tensor[1] + start * tensor[2] + head.to(tl.int64) * tensor[3], tensor[2]


@triton.jit
def rows_from(rows: tl.tuple, first: tl.tensor) -> tuple:
    """In a loop, this leaves a tile's offsets the same on every turn."""
    return rows[0] + tl.cast(first, tl.int64) * rows[1], rows[1]


@triton.jit
def load_tile(
    rows: tl.tuple, token: tl.tensor, length: tl.tensor, slab: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    column = slab * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = token[:, None] < length
    if SIZE // BLOCK * BLOCK != SIZE:
        mask &= column < SIZE
    return tl.load(rows[0] + (token[:, None].to(tl.int64) * rows[1] + column), mask=mask, other=0.0)


@triton.jit
def store_tile(
    values: tl.tensor, rows: tl.tuple, token: tl.tensor, length: tl.tensor, slab: tl.tensor, SIZE: tl.constexpr
) -> None:
    column = slab * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    mask = (token[:, None] < length) & (column < SIZE)
    tl.store(rows[0] + token[:, None].to(tl.int64) * rows[1] + column, values, mask=mask)


@triton.jit
def pair(
    a: tl.tensor,
    b: tl.tensor,
    gain: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`gain * a @ bᵀ` over the whole head. `left` and `right`, `(rows, token, length)`, give the other slabs."""
    block: tl.constexpr = a.shape[1]
    if block >= SIZE:
        products = tl.dot(a, tl.trans(b), input_precision=PRECISION) * gain
    else:
        products = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
        for slab in range((SIZE + block - 1) // block):
            one = load_tile(left[0], left[1], left[2], slab, SIZE, block)
            other = load_tile(right[0], right[1], right[2], slab, SIZE, block)
            # Triton would turn a plain sum into one running product through every slab, which loses accuracy in fp32.
            products = tl.fma(tl.dot(one, tl.trans(other), input_precision=PRECISION), gain, products)
    return products
