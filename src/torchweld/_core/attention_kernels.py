"""What packed and block-sparse attention share: reading, multiplying and writing tiles, and the steps of their loops.

A tensor is `(pointer, batch stride, token stride, head stride)`. The names are flash attention's: `p` is a tile of
probabilities, `dp` its gradient, `ds` the scores' gradient, and `delta` each query's sum of `p * dp`.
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
def head_dot(
    a: tl.tensor,
    b: tl.tensor,
    scale: tl.tensor,
    left: tl.tuple,
    right: tl.tuple,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`scale * a @ bᵀ` over the whole head. `left` and `right`, `(rows, token, length)`, give the other slabs."""
    block: tl.constexpr = a.shape[1]
    if block >= SIZE:
        products = tl.dot(a, tl.trans(b), input_precision=PRECISION) * scale
    else:
        products = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
        for slab in range((SIZE + block - 1) // block):
            one = load_tile(left[0], left[1], left[2], slab, SIZE, block)
            other = load_tile(right[0], right[1], right[2], slab, SIZE, block)
            # Triton would turn a plain sum into one running product through every slab, which loses accuracy in fp32.
            products = tl.fma(tl.dot(one, tl.trans(other), input_precision=PRECISION), scale, products)
    return products


@triton.jit
def add_values(acc: tl.tensor, rescale: tl.tensor, p: tl.tensor, v: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Adds a tile of keys to the unnormalized output."""
    return tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision=PRECISION)


@triton.jit
def add_query_gradient(
    dq: tl.tensor, p: tl.tensor, dp: tl.tensor, delta: tl.tensor, k: tl.tensor, PRECISION: tl.constexpr
) -> tuple:
    """Adds a tile of keys to `dq`, before the scale. Returns that and `ds`."""
    ds = p * (dp - delta[:, None])
    return tl.dot(ds.to(k.dtype), k, dq, input_precision=PRECISION), ds


@triton.jit
def add_key_value_gradients(
    dk: tl.tensor,
    dv: tl.tensor,
    p: tl.tensor,
    kept_p: tl.tensor,
    dp: tl.tensor,
    delta: tl.tensor,
    q: tl.tensor,
    do: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple:
    """Adds a tile of queries to `dk` and `dv`. `kept_p` is `p` after dropout.

    These tiles have keys down and queries across, so that they enter the products straight from registers.
    """
    dv = tl.dot(kept_p.to(do.dtype), do, dv, input_precision=PRECISION)
    ds = p * (dp - delta[None, :])
    return tl.dot(ds.to(q.dtype), q, dk, input_precision=PRECISION), dv
