"""The packed attention kernels. Scores live one tile at a time, under a running maximum and sum.

Backward is two kernels, one by queries and one by keys, so that nothing is summed by atomics. A head wider than `BLOCK`
is cut into slabs: the scores sum over all of them, and each program writes one.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, drop, keep_mask, load
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, next_power_of_2
from torchweld._core.random import dropout_levels
from torchweld._core.versions import matmul_takes_tf32


@triton.jit
def _span(bounds: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tuple:
    """A sequence's start and length, kept inside the tensor. The tokens after the last sequence count as one more."""
    start = tl.minimum(tl.maximum(tl.load(bounds + sequence).to(tl.int64), 0), tokens)
    end = tl.minimum(tl.load(bounds + tl.minimum(sequence + 1, sequences)).to(tl.int64), tokens)
    return start, tl.maximum(tl.where(sequence < sequences, end, tokens) - start, 0).to(tl.int32)


@triton.jit
def _locate(
    own: tl.tuple, other: tl.tuple, sequences: tl.tensor, TILE: tl.constexpr, HEADS: tl.constexpr, SLABS: tl.constexpr
) -> tuple:
    """This program's head, slab and tile, and its sequence on both sides. Each side is `(bounds, tokens)`.

    Sequence `s` owns the tiles from `start // TILE + s`, which leaves it enough without the host knowing any length.
    """
    tiles = tl.num_programs(0) // (HEADS * SLABS)
    slab, tile, head = tl.program_id(0) % SLABS, tl.program_id(0) // SLABS % tiles, tl.program_id(0) // SLABS // tiles
    low, high = sequences * 0, sequences + 1
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(own[0] + middle) // TILE + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    start, length = _span(own[0], low, sequences, own[1])
    other_start, other_length = _span(other[0], low, sequences, other[1])
    first = (tl.maximum(tile - start // TILE - low, 0) * TILE).to(tl.int32)
    return (
        head,
        slab,
        first,
        start,
        length,
        other_start,
        tl.where((low < sequences) & (first < length), other_length, 0),
    )


@triton.jit
def _rows(tensor: tl.tuple, start: tl.tensor, head: tl.tensor) -> tuple:
    """One head of one sequence of `(pointer, token stride, head stride)`, as `(pointer, token stride)`."""
    return tensor[0] + start * tensor[1] + head.to(tl.int64) * tensor[2], tensor[1]


@triton.jit
def _tile(
    rows: tl.tuple, token: tl.tensor, length: tl.tensor, slab: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    column = slab * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (token[:, None] < length) & (column < SIZE)
    return tl.load(rows[0] + token[:, None].to(tl.int64) * rows[1] + column, mask=mask, other=0.0)


@triton.jit
def _store(
    values: tl.tensor, out: tl.tensor, place: tl.tuple, slab: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    start, token, length, head = place
    column = slab * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    offset = ((start + token[:, None]) * HEADS + head) * SIZE + column
    tl.store(out + offset, values, mask=(token[:, None] < length) & (column < SIZE))


@triton.jit
def _pair(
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
            one = _tile(left[0], left[1], left[2], slab, SIZE, block)
            other = _tile(right[0], right[1], right[2], slab, SIZE, block)
            # One running sum through every slab would lose accuracy in fp32.
            products += tl.dot(one, tl.trans(other), input_precision=PRECISION) * gain
    return products


@triton.jit
def _mask(scores: tl.tensor, row: tl.tensor, column: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    last = tl.minimum(row, keys - 1)[:, None] if CAUSAL else keys - 1
    return tl.where(column[None, :] <= last, scores, -float("inf"))


@Kernel
def _forward(
    out: tl.tensor,
    statistics: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    sequences: tl.int64,
    tokens: tl.int64,
    key_tokens: tl.int64,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, slab, first, start, length, key_start, keys = _locate(
        (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, (SIZE + BLOCK - 1) // BLOCK
    )
    q_rows = _rows(query, start, head)
    k_rows, v_rows = _rows(key, key_start, head // GROUP), _rows(value, key_start, head // GROUP)
    row = first + tl.arange(0, QUERIES)
    q = _tile(q_rows, row, length, slab, SIZE, BLOCK)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    context = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first_key in range(0, tl.minimum(keys, first + QUERIES) if CAUSAL else keys, KEYS):
        column = first_key + tl.arange(0, KEYS)
        k = _tile(k_rows, column, keys, slab, SIZE, BLOCK)
        scores = _pair(q, k, scale * LOG2_E, (q_rows, row, length), (k_rows, column, keys), SIZE, PRECISION)
        scores = _mask(scores, row, column, keys, CAUSAL)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights = drop(weights, seed, threshold, 1.0, (start + row[:, None]) * HEADS + head, first_key, key_tokens)
        v = _tile(v_rows, column, keys, slab, SIZE, BLOCK)
        context = tl.dot(weights.to(v.dtype), v, context * decay[:, None], input_precision=PRECISION)
    inverse_total = tl.where(total == 0, 0.0, tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total))
    _store(context * (factor * inverse_total)[:, None], out, (start, row, length, head), slab, HEADS, SIZE)
    tl.store(statistics + head * tokens + start + row, peak, mask=row < length)
    tl.store(statistics + (HEADS + head) * tokens + start + row, inverse_total, mask=row < length)


@triton.jit
def _score_gradients(
    by_query: tl.tuple,
    by_key: tl.tuple,
    per_row: tl.tuple,
    seed: tl.tensor,
    levels: tl.tuple,
    random_row: tl.tensor,
    first_key: tl.tensor,
    CAUSAL: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple:
    """A tile's probabilities, those that dropout kept (not yet rescaled), and the probabilities' gradient."""
    q, do, q_rows, do_rows, row, length = by_query
    k, v, k_rows, v_rows, column, keys = by_key
    peak, inverse_total = per_row
    threshold, factor, scale, key_tokens = levels
    scores = _pair(q, k, scale * LOG2_E, (q_rows, row, length), (k_rows, column, keys), SIZE, PRECISION)
    weights = tl.exp2(_mask(scores, row, column, keys, CAUSAL) - peak[:, None]) * inverse_total[:, None]
    upstream = _pair(do, v, factor, (do_rows, row, length), (v_rows, column, keys), SIZE, PRECISION)
    kept = weights
    if seed is not None:
        keep = keep_mask(seed, threshold, random_row, first_key, key_tokens, weights.shape[1])
        kept, upstream = tl.where(keep, weights, 0.0), tl.where(keep, upstream, 0.0)
    return weights, kept, upstream


@Kernel
def _backward(
    grad: tl.tensor,
    grad_value: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    means: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    sequences: tl.int64,
    tokens: tl.int64,
    key_tokens: tl.int64,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `grad_value`: the query's gradient, and `means`. With it, afterwards: the key's and the value's."""
    slabs: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    levels = threshold, factor, scale, key_tokens
    if grad_value is None:
        head, slab, first, start, length, key_start, keys = _locate(
            (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, slabs
        )
        q_rows, do_rows = _rows(query, start, head), _rows(grad_out, start, head)
        k_rows, v_rows = _rows(key, key_start, head // GROUP), _rows(value, key_start, head // GROUP)
        row = first + tl.arange(0, QUERIES)
        mean = tl.zeros((QUERIES,), tl.float32)
        for part in range(slabs):
            produced = _tile(_rows(out, start, head), row, length, part, SIZE, BLOCK).to(tl.float32)
            mean += tl.sum(produced * _tile(do_rows, row, length, part, SIZE, BLOCK).to(tl.float32), 1)
        at = head * tokens + start + row
        per_row = load(statistics + at, row < length), load(statistics + HEADS * tokens + at, row < length)
        q, do = _tile(q_rows, row, length, slab, SIZE, BLOCK), _tile(do_rows, row, length, slab, SIZE, BLOCK)
        total, mean_key = tl.zeros((QUERIES, BLOCK), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
        exact_mean, excess = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.float32)
        for first_key in range(0, tl.minimum(keys, first + QUERIES) if CAUSAL else keys, KEYS):
            column = first_key + tl.arange(0, KEYS)
            k, v = _tile(k_rows, column, keys, slab, SIZE, BLOCK), _tile(v_rows, column, keys, slab, SIZE, BLOCK)
            weights, _, upstream = _score_gradients(
                (q, do, q_rows, do_rows, row, length), (k, v, k_rows, v_rows, column, keys), per_row,
                seed, levels, (start + row[:, None]) * HEADS + head, first_key, CAUSAL, SIZE, PRECISION,
            )  # fmt: skip
            slopes = (weights * (upstream - mean[:, None])).to(k.dtype)
            exact_mean += tl.sum(weights * upstream, 1)
            excess += tl.sum(slopes.to(tl.float32), 1)
            total = tl.dot(slopes, k, total, input_precision=PRECISION)
            mean_key = tl.dot(weights.to(k.dtype), k, mean_key, input_precision=PRECISION)
        tl.store(means + at, exact_mean, mask=row < length)
        # A row's slopes sum to zero, but `mean` came from the rounded output. Under sharp attention that error would
        # outweigh the gradient, so it is taken back out.
        _store((total - excess[:, None] * mean_key) * scale, grad, (start, row, length, head), slab, HEADS, SIZE)
    else:
        key_head, slab, first_key, key_start, keys, start, length = _locate(
            (key_bounds, key_tokens), (query_bounds, tokens), sequences, KEYS, HEADS // GROUP, slabs
        )
        k_rows, v_rows = _rows(key, key_start, key_head), _rows(value, key_start, key_head)
        column = first_key + tl.arange(0, KEYS)
        k, v = _tile(k_rows, column, keys, slab, SIZE, BLOCK), _tile(v_rows, column, keys, slab, SIZE, BLOCK)
        total, value_total = tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((KEYS, BLOCK), tl.float32)
        for member in range(GROUP):
            head = key_head * GROUP + member
            q_rows, do_rows = _rows(query, start, head), _rows(grad_out, start, head)
            for first in range(first_key if CAUSAL else 0, length, QUERIES):
                row = first + tl.arange(0, QUERIES)
                at, live = head * tokens + start + row, row < length
                # A row past the end gets an infinite peak, and so no weight.
                peak = tl.load(statistics + at, mask=live, other=float("inf"))
                per_row = peak, load(statistics + HEADS * tokens + at, live)
                q, do = _tile(q_rows, row, length, slab, SIZE, BLOCK), _tile(do_rows, row, length, slab, SIZE, BLOCK)
                weights, kept, upstream = _score_gradients(
                    (q, do, q_rows, do_rows, row, length), (k, v, k_rows, v_rows, column, keys), per_row,
                    seed, levels, (start + row[:, None]) * HEADS + head, first_key, CAUSAL, SIZE, PRECISION,
                )  # fmt: skip
                slopes = (weights * (upstream - load(means + at, live)[:, None])).to(q.dtype)
                value_total = tl.dot(tl.trans(kept.to(q.dtype)), do, value_total, input_precision=PRECISION)
                total = tl.dot(tl.trans(slopes), q, total, input_precision=PRECISION)
        _store(total * scale, grad, (key_start, column, keys, key_head), slab, HEADS // GROUP, SIZE)
        _store(value_total * factor, grad_value, (key_start, column, keys, key_head), slab, HEADS // GROUP, SIZE)


@functools.cache
def _tiling(size: int, itemsize: int, role: str) -> dict[str, int]:
    """Every choice fits in the 99 KiB of shared memory that the smallest supported cards have."""
    block = max(next_power_of_2(size), 16)
    if block * itemsize > 256 or itemsize == 4:
        block = min(block, 512 // itemsize if size <= 256 else 64)
        return {"QUERIES": 32, "KEYS": 32, "BLOCK": block, "num_warps": 4, "num_stages": 1}
    keys = 32 if role == "forward" and block <= 64 else 64
    stages = 3 if block <= 64 else 2
    return {"QUERIES": 64, "KEYS": keys, "BLOCK": block, "num_warps": 4, "num_stages": stages}


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    tensor = tensor if tensor.stride(2) == 1 else tensor.clone(memory_format=torch.contiguous_format)
    return tensor, tensor.stride(0), tensor.stride(1)


def _launch(kernel: Kernel, role: str, own: tuple[Any, ...], *shared: Any) -> None:
    query, key, value, query_bounds, key_bounds, seed, scale, is_causal, p = shared
    tokens, heads, size = query.shape
    tiling, sequences = _tiling(size, query.itemsize, role), len(query_bounds) - 1
    walked, tile = (key, tiling["KEYS"]) if role == "keys" else (query, tiling["QUERIES"])
    programs = (len(walked) // tile + sequences + 1) * walked.shape[1] * cdiv(size, tiling["BLOCK"])
    kernel(
        programs if len(walked) else 0, *own, _strided(query), _strided(key), _strided(value),
        query_bounds.contiguous(), key_bounds.contiguous(), seed, *dropout_levels(p), scale, sequences, tokens,
        len(key), CAUSAL=is_causal, HEADS=heads, GROUP=heads // key.shape[1], SIZE=size,
        PRECISION="tf32" if matmul_takes_tf32() else "ieee", **tiling,
    )  # fmt: skip


@Kernel
def _check_bounds(bounds: tl.tensor, sequences: tl.int64, tokens: tl.int64) -> None:
    """A kernel of its own, because asserts would slow the others down."""
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    start = tl.load(bounds + index, mask=index <= sequences, other=0)
    end = tl.where(index < sequences, tl.load(bounds + index + 1, mask=index < sequences, other=0), tokens)
    tl.device_assert((start <= end) & ((index > 0) | (start == 0)), "cu_seqlens must rise from 0 to at most the tokens")


def attention_forward(outputs: tuple[Tensor, Tensor], *shared: Any) -> None:
    query, key, _, query_bounds, key_bounds, *_ = shared
    for bounds, tokens in ((query_bounds, len(query)), (key_bounds, len(key))):
        _check_bounds(cdiv(len(bounds), 1024), bounds.contiguous(), len(bounds) - 1, tokens, **WITH_ASSERTS)
    _launch(_forward, "forward", outputs, *shared)


def attention_backward(
    outputs: tuple[Tensor, Tensor, Tensor], grad_out: Tensor, out: Tensor, statistics: Tensor, *shared: Any
) -> None:
    grad_query, grad_key, grad_value = outputs
    saved = _strided(grad_out), _strided(out), statistics.contiguous(), statistics.new_empty(statistics.shape[1:])
    _launch(_backward, "queries", (grad_query, None, *saved), *shared)
    _launch(_backward, "keys", (grad_key, grad_value, *saved), *shared)
