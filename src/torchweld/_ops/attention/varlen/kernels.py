"""The attention kernels. Scores live one tile at a time, under a running maximum and sum.

Backward is two kernels, one by queries and one by keys, so that nothing is summed by atomics. A head wider than `BLOCK`
is cut into slabs: the scores sum over all of them, and each program writes one. For narrow heads the work on each score
takes longer than the products, so tiles that need no masking get a loop of their own.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, load
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense, register_limit
from torchweld._core.precision import dot_precision
from torchweld._ops.attention.varlen.noise_kernels import key_noise, query_noise, tile_noise
from torchweld._ops.attention.varlen.reference import noise_levels
from torchweld._ops.attention.varlen.tiles import (
    load_tile,
    locate,
    pair,
    rows_from,
    rows_of,
    slab_width,
    store_tile,
    strided,
)

_LOWEST = tl.constexpr(-1e38)  # As a peak it is finite, so that a query with no keys gets no weights.


@triton.jit
def _key_runs(
    first: tl.tensor, keys: tl.tensor, CAUSAL: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
) -> tuple:
    """The ends of the tiles of keys that need no masking, and of the rest."""
    if CAUSAL:
        ends = 0, tl.minimum(keys, first) // KEYS * KEYS, tl.minimum(keys, first + QUERIES)
    else:
        ends = 0, keys // KEYS * KEYS, keys
    return ends


@triton.jit
def _hide(
    scores: tl.tensor, sight: tl.tensor, place: tl.tuple, AT_EDGE: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    """`place` has the queries and the keys as a column and a row, either way round, and the two lengths."""
    row, column, length, keys = place
    if sight is not None:
        offset = row.to(tl.int64) * sight[1] + column
        # Triton loads 16 bytes at once only if it knows that the mask changes no more often.
        seen = tl.load(sight[0] + offset, mask=(row < length) & (column < sight[2]), other=0)
        scores = tl.where(seen != 0, scores, -float("inf"))
    if AT_EDGE:
        scores = tl.where(column <= (tl.minimum(row, keys - 1) if CAUSAL else keys - 1), scores, -float("inf"))
    return scores


@triton.jit
def _sight(visible: tl.tuple, item: tl.tensor, head: tl.tensor) -> tuple:
    """One head's mask: its start, the stride between its queries, and its keys."""
    return rows_of(visible, item, 0, head)[0], visible[2], visible[4]


@triton.jit
def _weights(scores: tl.tensor, gain: tl.tensor, peak: tl.tensor) -> tl.tensor:
    return tl.exp2(scores * gain - peak)


@Kernel
def _forward(
    statistics: tl.tensor,
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    visible: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    sequences: tl.int64,
    tokens: tl.int64,
    key_tokens: tl.int64,
    per_head: tl.int64,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item, head, slab, first, start, length, key_start, keys = locate(
        (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, (SIZE + BLOCK - 1) // BLOCK
    )
    q_rows, sight = rows_of(query, item, start, head), None if visible is None else _sight(visible, item, head)
    k_rows, v_rows = rows_of(key, item, key_start, head // GROUP), rows_of(value, item, key_start, head // GROUP)
    row, lane, gain = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), scale * LOG2_E
    at, live = head * per_head + item * tokens + start + row, row < length
    q = load_tile(q_rows, row, length, slab, SIZE, BLOCK)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, at)
    peak, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    context, ends = tl.zeros((QUERIES, BLOCK), tl.float32), _key_runs(first, keys, CAUSAL, QUERIES, KEYS)
    for run in tl.static_range(2):
        for first_key in tl.range(ends[run], ends[run + 1], KEYS, num_stages=1 if run else None):
            k_here, left = rows_from(k_rows, first_key), keys - first_key if run else KEYS
            k = load_tile(k_here, lane, left, slab, SIZE, BLOCK)
            scores = pair(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
            scores = _hide(scores, sight, (row[:, None], first_key + lane[None, :], length, keys), run, CAUSAL)
            higher = tl.maximum(peak, tl.max(scores, 1) * gain)
            weights, decay = _weights(scores, gain, higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if seed is not None:
                mixed = tile_noise(seed_word, noise, first_key, KEYS)
                # With a constant zero, the compiler would choose after rounding, in thrice the instructions.
                weights = tl.where(mixed >= threshold.to(tl.int32), weights, factor * 0.0)
            v = load_tile(rows_from(v_rows, first_key), lane, left, slab, SIZE, BLOCK)
            context = tl.dot(weights.to(v.dtype), v, context * decay[:, None], input_precision=PRECISION)
    inverse_total = tl.where(total == 0, 0.0, tl.div_rn(tl.full(total.shape, 1.0, tl.float32), total))
    store_tile(context * (factor * inverse_total)[:, None], rows_of(out, item, start, head), row, length, slab, SIZE)
    if q.dtype == tl.float32:
        tl.store(statistics + HEADS * per_head + at, inverse_total, mask=live)
    else:  # One number is then exact enough, and spares backward a product for each score.
        peak = tl.where(total == 0, 0.0, peak + tl.log2(total))
    tl.store(statistics + at, peak, mask=live)


@Kernel
def _query_backward(
    statistics: tl.tensor,
    records: tl.tensor,
    grad_query: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    visible: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    sequences: tl.int64,
    tokens: tl.int64,
    key_tokens: tl.int64,
    per_head: tl.int64,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Also writes each query's record: its two statistics, its probabilities' mean gradient, and its noise."""
    slabs: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    item, head, slab, first, start, length, key_start, keys = locate(
        (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, slabs
    )
    q_rows, sight = rows_of(query, item, start, head), None if visible is None else _sight(visible, item, head)
    k_rows, v_rows = rows_of(key, item, key_start, head // GROUP), rows_of(value, item, key_start, head // GROUP)
    do_rows, out_rows = rows_of(grad_out, item, start, head), rows_of(out, item, start, head)
    row, lane, gain = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), scale * LOG2_E
    at, live = head * per_head + item * tokens + start + row, row < length
    q, do = load_tile(q_rows, row, length, slab, SIZE, BLOCK), load_tile(do_rows, row, length, slab, SIZE, BLOCK)
    mean, peak = tl.zeros((QUERIES,), tl.float32), tl.load(statistics + at, mask=live, other=float("inf"))
    for part in range(slabs):
        produced = load_tile(out_rows, row, length, part, SIZE, BLOCK).to(tl.float32)
        mean += tl.sum(produced * (do if slabs == 1 else load_tile(do_rows, row, length, part, SIZE, BLOCK)), 1)
    mean /= tl.maximum(factor, 1.0)
    inverse_total, noise = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.int32)
    if q.dtype == tl.float32:
        inverse_total = load(statistics + HEADS * per_head + at, live)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, at)
    total, mean_key = tl.zeros((QUERIES, BLOCK), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    shortfall, excess = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, 16), tl.float32)
    mass, ends = tl.zeros((QUERIES,), tl.float32), _key_runs(first, keys, CAUSAL, QUERIES, KEYS)
    for run in tl.static_range(2):
        for first_key in tl.range(ends[run], ends[run + 1], KEYS, num_stages=1 if run else None):
            k_here, v_here = rows_from(k_rows, first_key), rows_from(v_rows, first_key)
            left = keys - first_key if run else KEYS
            k, v = load_tile(k_here, lane, left, slab, SIZE, BLOCK), load_tile(v_here, lane, left, slab, SIZE, BLOCK)
            scores = pair(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
            upstream = pair(do, v, 1.0, (do_rows, row, length), (v_here, lane, left), SIZE, PRECISION)
            scores = _hide(scores, sight, (row[:, None], first_key + lane[None, :], length, keys), run, CAUSAL)
            weights = _weights(scores, gain, peak[:, None])
            if q.dtype == tl.float32:
                weights *= inverse_total[:, None]
            if seed is not None:
                mixed = tile_noise(seed_word, noise, first_key, KEYS)
                upstream = tl.where(mixed >= threshold.to(tl.int32), upstream, 0.0)
            slopes = weights * (upstream - mean[:, None])
            total = tl.dot(slopes.to(k.dtype), k, total, input_precision=PRECISION)
            if query_bounds is not None:
                shortfall, mass = shortfall + tl.sum(slopes, 1), mass + tl.sum(weights, 1)
                excess = tl.dot(slopes.to(k.dtype), tl.full((KEYS, 16), 1, k.dtype), excess, input_precision=PRECISION)
                mean_key = tl.dot(weights.to(k.dtype), k, mean_key, input_precision=PRECISION)
    # A row's slopes sum to zero, but `mean` came from the rounded output. Under sharp attention that error would
    # outweigh the gradient, so packed attention takes it back out. The other form stands in for SDPA, which does not.
    mean += shortfall / tl.where(mass > 0, mass, 1.0)
    record = tl.join(tl.join(peak, inverse_total), tl.join(mean, noise.to(tl.float32, bitcast=True)))
    tl.store(records + at[:, None] * 4 + tl.arange(0, 4), tl.reshape(record, QUERIES, 4), mask=live[:, None])
    total = (total - tl.max(excess, 1)[:, None] * mean_key) * (scale * factor)
    store_tile(total, rows_of(grad_query, item, start, head), row, length, slab, SIZE)


@Kernel
def _key_backward(
    records: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    visible: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    sequences: tl.int64,
    tokens: tl.int64,
    key_tokens: tl.int64,
    per_head: tl.int64,
    CAUSAL: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Its tiles have keys down and queries across, so that they enter the next products from registers."""
    item, key_head, slab, first_key, key_start, keys, start, length = locate(
        (key_bounds, key_tokens), (query_bounds, tokens), sequences, KEYS, HEADS // GROUP, (SIZE + BLOCK - 1) // BLOCK
    )
    k_rows, v_rows = rows_of(key, item, key_start, key_head), rows_of(value, item, key_start, key_head)
    column, lane, gain = first_key + tl.arange(0, KEYS), tl.arange(0, QUERIES), scale * LOG2_E
    k, v = load_tile(k_rows, column, keys, slab, SIZE, BLOCK), load_tile(v_rows, column, keys, slab, SIZE, BLOCK)
    if seed is not None:
        own_noise = key_noise(tl.load(seed).to(tl.uint32), column)
    total, value_total = tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((KEYS, BLOCK), tl.float32)
    # Only the diagonal is masked. A key past the end spoils its own row alone, and a query there is all zeros.
    if CAUSAL:
        ends = first_key, tl.minimum(first_key + (KEYS + QUERIES - 1) // QUERIES * QUERIES, length), length
    else:
        ends = 0, 0, length
    for member in range(GROUP):
        head = key_head * GROUP + member
        q_rows, do_rows = rows_of(query, item, start, head), rows_of(grad_out, item, start, head)
        sight = None if visible is None else _sight(visible, item, head)
        for run in tl.static_range(0 if CAUSAL else 1, 2):
            for first in tl.range(ends[run], ends[run + 1], QUERIES, num_stages=None if run else 1):
                q_here, do_here, left = rows_from(q_rows, first), rows_from(do_rows, first), length - first
                # One wide load. Triton would have every thread fetch its own part of four separate vectors.
                at = records + (head * per_head + item * tokens + start + first) * 4
                record = load(at + (lane[:, None] * 4 + tl.arange(0, 4)), lane[:, None] < left)
                moments, others = tl.split(tl.reshape(record, QUERIES, 2, 2))
                peak, inverse_total = tl.split(moments)
                mean, noise = tl.split(others)
                q, do = (
                    load_tile(q_here, lane, left, slab, SIZE, BLOCK),
                    load_tile(do_here, lane, left, slab, SIZE, BLOCK),
                )
                scores = pair(k, q, 1.0, (k_rows, column, keys), (q_here, lane, left), SIZE, PRECISION)
                upstream = pair(v, do, 1.0, (v_rows, column, keys), (do_here, lane, left), SIZE, PRECISION)
                scores = _hide(scores, sight, (first + lane[None, :], column[:, None], length, keys), 1 - run, CAUSAL)
                weights = _weights(scores, gain, peak[None, :])
                if q.dtype == tl.float32:
                    weights *= inverse_total[None, :]
                kept = weights
                if seed is not None:
                    keep = own_noise[:, None] * noise.to(tl.int32, bitcast=True)[None, :] >= threshold.to(tl.int32)
                    kept, upstream = tl.where(keep, weights, factor * 0.0), tl.where(keep, upstream, 0.0)
                value_total = tl.dot(kept.to(q.dtype), do, value_total, input_precision=PRECISION)
                slopes = weights * (upstream - mean[None, :])
                total = tl.dot(slopes.to(q.dtype), q, total, input_precision=PRECISION)
    store_tile(total * (scale * factor), rows_of(grad_key, item, key_start, key_head), column, keys, slab, SIZE)
    store_tile(value_total * factor, rows_of(grad_value, item, key_start, key_head), column, keys, slab, SIZE)


@functools.cache
def _tiling(size: int, itemsize: int, kernel: Kernel, plain: bool) -> dict[str, int]:
    """Every choice fits in the 99 KiB of shared memory that the smallest supported cards have.

    `plain` means with no bounds and no mask, which take registers.
    """
    block = slab_width(size, itemsize)
    if size > 128 or itemsize == 4:
        return {"QUERIES": 32, "KEYS": 32, "BLOCK": block, "num_warps": 4, "num_stages": 1}
    if block > 64:
        return {"QUERIES": 64, "KEYS": 64, "BLOCK": block, "num_warps": 4, "num_stages": 2}
    queries, keys = (32, 64) if kernel is _key_backward else (64, 64 if kernel is _forward else 32)
    registers = register_limit(128 if plain and kernel is _query_backward else 168)  # Four programs at once, or three.
    return {"QUERIES": queries, "KEYS": keys, "BLOCK": block, "num_warps": 4, "num_stages": 3, **registers}


class _Problem:
    """What the three kernels share."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor | None, *rest: Any) -> None:
        key_bounds, visible, seed, _tokens_first, scale, is_causal, p = rest
        shape, key_shape, self.packed = query.shape, key.shape, query_bounds is not None
        self.heads, self.key_heads, self.size, self.itemsize = shape[1], key_shape[1], shape[-1], query.itemsize
        if query_bounds is None:
            self.sequences, self.tokens, self.key_tokens = shape[0], shape[2], key_shape[2]
        else:
            self.sequences, self.tokens, self.key_tokens = len(query_bounds) - 1, shape[0], key_shape[0]
        self.plain = not self.packed and visible is None
        self.arguments = (
            strided(query), strided(key), strided(value), dense(query_bounds), dense(key_bounds),
            None if visible is None else (*strided(visible.view(torch.int8)), self.key_tokens),
            seed, *noise_levels(p), scale, self.sequences, self.tokens, self.key_tokens,
            self.tokens * (1 if self.packed else self.sequences),
        )  # fmt: skip
        precision = dot_precision() if self.itemsize == 4 else "ieee"
        sizes = {"HEADS": self.heads, "GROUP": self.heads // self.key_heads, "SIZE": self.size}
        self.constants = {"CAUSAL": is_causal, "PRECISION": precision, **sizes}

    def launch(self, kernel: Kernel, *own: Any) -> None:
        tiling = _tiling(self.size, self.itemsize, kernel, self.plain)
        if kernel is _key_backward:
            heads, tokens, tile = self.key_heads, self.key_tokens, tiling["KEYS"]
        else:
            heads, tokens, tile = self.heads, self.tokens, tiling["QUERIES"]
        tiles = tokens // tile + self.sequences + 1 if self.packed and tokens else cdiv(tokens, tile) * self.sequences
        kernel(tiles * heads * cdiv(self.size, tiling["BLOCK"]), *own, *self.arguments, **self.constants, **tiling)


@Kernel
def _check_bounds(bounds: tl.tensor, sequences: tl.int64, tokens: tl.int64) -> None:
    """A kernel of its own, because asserts would slow the others down."""
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    start = tl.load(bounds + index, mask=index <= sequences, other=0)
    end = tl.where(index < sequences, tl.load(bounds + index + 1, mask=index < sequences, other=0), tokens)
    tl.device_assert((start <= end) & ((index > 0) | (start == 0)), "cu_seqlens must rise from 0 to at most the tokens")


def attention_forward(outputs: tuple[Tensor, Tensor], *shared: Any) -> None:
    query, key, _, query_bounds, key_bounds, *_ = shared
    for bounds, tokens in () if query_bounds is None else ((query_bounds, len(query)), (key_bounds, len(key))):
        _check_bounds(cdiv(len(bounds), 1024), bounds.contiguous(), len(bounds) - 1, tokens, **WITH_ASSERTS)
    _Problem(*shared).launch(_forward, outputs[1], strided(outputs[0]))


def attention_backward(
    grads: tuple[Any, ...], together: bool, grad_out: Tensor, out: Tensor, statistics: Tensor, *shared: Any
) -> None:
    grad_query, grad_key, grad_value = map(strided, grads[0].unbind() if together else grads)
    problem, upstream = _Problem(*shared), strided(grad_out)
    records = statistics.new_empty(size=(*statistics.shape[1:], 4))
    problem.launch(_query_backward, statistics.contiguous(), records, grad_query, upstream, strided(out))
    problem.launch(_key_backward, records, grad_key, grad_value, upstream)
