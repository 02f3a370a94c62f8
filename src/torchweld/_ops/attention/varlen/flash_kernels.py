"""The attention kernels. Scores live one tile at a time, under a running maximum and sum.

Backward is two kernels, one by queries and one by keys, so that nothing is summed by atomics. A head wider than `BLOCK`
is cut into slabs: the scores sum over all of them, and each program writes one. For narrow heads the work on each score
takes longer than the products, so tiles that need no masking get a loop of their own.
"""

import triton
import triton.language as tl

from torchweld._core.attention_kernels import (
    add_key_value_gradients,
    add_query_gradient,
    add_values,
    head_dot,
    load_tile,
    rows_from,
    rows_of,
    store_tile,
)
from torchweld._core.kernels import LOG2_E, load
from torchweld._core.launch import Kernel
from torchweld._core.softmax_kernels import (
    LOWEST,
    add_scores,
    exp2_scores,
    reciprocal_or_zero,
)
from torchweld._ops.attention.varlen.noise_kernels import key_noise, query_noise, tile_noise
from torchweld._ops.attention.varlen.tiles import locate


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
def _mask_scores(
    scores: tl.tensor, head_mask: tl.tensor, place: tl.tuple, AT_EDGE: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    """`place` has the queries and the keys as a column and a row, either way round, and the two lengths."""
    row, column, length, keys = place
    if head_mask is not None:
        offset = row.to(tl.int64) * head_mask[1] + column
        # Triton loads 16 bytes at once only if it knows that the mask changes no more often.
        allowed = tl.load(head_mask[0] + offset, mask=(row < length) & (column < head_mask[2]), other=0)
        scores = tl.where(allowed != 0, scores, -float("inf"))
    if AT_EDGE:
        scores = tl.where(column <= (tl.minimum(row, keys - 1) if CAUSAL else keys - 1), scores, -float("inf"))
    return scores


@triton.jit
def _head_mask(visible: tl.tuple, item: tl.tensor, head: tl.tensor) -> tuple:
    """One head's mask: its start, the stride between its queries, and its keys."""
    return rows_of(visible, item, 0, head)[0], visible[2], visible[4]


@Kernel
def attention_forward_kernel(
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
    """Flash attention: a tile of queries passes over the keys under an online softmax, so no score is stored.

    `statistics` gets each query's `lse` in base 2. In fp32 that would lose accuracy where scores are large, so there
    `lse` is the maximum alone, and a second plane holds the inverse of the sum.
    """
    item, head, slab, first, start, length, key_start, keys = locate(
        (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, (SIZE + BLOCK - 1) // BLOCK
    )
    q_rows, head_mask = rows_of(query, item, start, head), None if visible is None else _head_mask(visible, item, head)
    k_rows, v_rows = rows_of(key, item, key_start, head // GROUP), rows_of(value, item, key_start, head // GROUP)
    row, lane, scale_log2 = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), scale * LOG2_E
    at, live = head * per_head + item * tokens + start + row, row < length
    q = load_tile(q_rows, row, length, slab, SIZE, BLOCK)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, at)
    row_max, row_sum = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc, ends = tl.zeros((QUERIES, BLOCK), tl.float32), _key_runs(first, keys, CAUSAL, QUERIES, KEYS)
    for run in tl.static_range(2):
        for first_key in tl.range(ends[run], ends[run + 1], KEYS, num_stages=1 if run else None):
            k_here, left = rows_from(k_rows, first_key), keys - first_key if run else KEYS
            k = load_tile(k_here, lane, left, slab, SIZE, BLOCK)
            scores = head_dot(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
            scores = _mask_scores(
                scores, head_mask, (row[:, None], first_key + lane[None, :], length, keys), run, CAUSAL
            )
            row_max, row_sum, p, rescale = add_scores(row_max, row_sum, scores, scale_log2)
            if seed is not None:
                random = tile_noise(seed_word, noise, first_key, KEYS)
                # With a constant zero, the compiler would choose after rounding, in thrice the instructions.
                p = tl.where(random >= threshold.to(tl.int32), p, factor * 0.0)
            v = load_tile(rows_from(v_rows, first_key), lane, left, slab, SIZE, BLOCK)
            acc = add_values(acc, rescale, p, v, PRECISION)
    inverse_sum = reciprocal_or_zero(row_sum)
    store_tile(acc * (factor * inverse_sum)[:, None], rows_of(out, item, start, head), row, length, slab, SIZE)
    if q.dtype == tl.float32:
        tl.store(statistics + HEADS * per_head + at, inverse_sum, mask=live)
        lse = row_max
    else:  # One number is then exact enough, and spares backward a product for each score.
        lse = tl.where(row_sum == 0, 0.0, row_max + tl.log2(row_sum))
    tl.store(statistics + at, lse, mask=live)


@Kernel
def attention_backward_query_kernel(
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
    """A tile of `dq`, from probabilities that are computed again.

    It also writes one record for each query (`lse`, the inverse sum, `delta` and dropout's noise) for the pass by keys.
    """
    slabs: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    item, head, slab, first, start, length, key_start, keys = locate(
        (query_bounds, tokens), (key_bounds, key_tokens), sequences, QUERIES, HEADS, slabs
    )
    q_rows, head_mask = rows_of(query, item, start, head), None if visible is None else _head_mask(visible, item, head)
    k_rows, v_rows = rows_of(key, item, key_start, head // GROUP), rows_of(value, item, key_start, head // GROUP)
    do_rows, out_rows = rows_of(grad_out, item, start, head), rows_of(out, item, start, head)
    row, lane, scale_log2 = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), scale * LOG2_E
    at, live = head * per_head + item * tokens + start + row, row < length
    q, do = load_tile(q_rows, row, length, slab, SIZE, BLOCK), load_tile(do_rows, row, length, slab, SIZE, BLOCK)
    delta, lse = tl.zeros((QUERIES,), tl.float32), tl.load(statistics + at, mask=live, other=float("inf"))
    for part in range(slabs):
        o = load_tile(out_rows, row, length, part, SIZE, BLOCK).to(tl.float32)
        delta += tl.sum(o * (do if slabs == 1 else load_tile(do_rows, row, length, part, SIZE, BLOCK)), 1)
    delta /= tl.maximum(factor, 1.0)
    inverse_sum, noise = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.int32)
    if q.dtype == tl.float32:
        inverse_sum = load(statistics + HEADS * per_head + at, live)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, at)
    dq, mean_key = tl.zeros((QUERIES, BLOCK), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    ds_sum, rounded_ds_sum = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, 16), tl.float32)
    p_sum, ends = tl.zeros((QUERIES,), tl.float32), _key_runs(first, keys, CAUSAL, QUERIES, KEYS)
    for run in tl.static_range(2):
        for first_key in tl.range(ends[run], ends[run + 1], KEYS, num_stages=1 if run else None):
            k_here, v_here = rows_from(k_rows, first_key), rows_from(v_rows, first_key)
            left = keys - first_key if run else KEYS
            k, v = load_tile(k_here, lane, left, slab, SIZE, BLOCK), load_tile(v_here, lane, left, slab, SIZE, BLOCK)
            scores = head_dot(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
            dp = head_dot(do, v, 1.0, (do_rows, row, length), (v_here, lane, left), SIZE, PRECISION)
            scores = _mask_scores(
                scores, head_mask, (row[:, None], first_key + lane[None, :], length, keys), run, CAUSAL
            )
            p = exp2_scores(scores, scale_log2, lse[:, None])
            if q.dtype == tl.float32:
                p *= inverse_sum[:, None]
            if seed is not None:
                random = tile_noise(seed_word, noise, first_key, KEYS)
                dp = tl.where(random >= threshold.to(tl.int32), dp, 0.0)
            dq, ds = add_query_gradient(dq, p, dp, delta, k, PRECISION)
            if query_bounds is not None:
                ds_sum, p_sum = ds_sum + tl.sum(ds, 1), p_sum + tl.sum(p, 1)
                rounded_ds_sum = tl.dot(
                    ds.to(k.dtype), tl.full((KEYS, 16), 1, k.dtype), rounded_ds_sum, input_precision=PRECISION
                )
                mean_key = tl.dot(p.to(k.dtype), k, mean_key, input_precision=PRECISION)
    # A row of `ds` sums to zero, but `delta` came from the rounded output. Under sharp attention that error would
    # outweigh the gradient, so packed attention takes it back out. The other form stands in for SDPA, which does not.
    delta += ds_sum / tl.where(p_sum > 0, p_sum, 1.0)
    record = tl.join(tl.join(lse, inverse_sum), tl.join(delta, noise.to(tl.float32, bitcast=True)))
    tl.store(records + at[:, None] * 4 + tl.arange(0, 4), tl.reshape(record, QUERIES, 4), mask=live[:, None])
    dq = (dq - tl.max(rounded_ds_sum, 1)[:, None] * mean_key) * (scale * factor)
    store_tile(dq, rows_of(grad_query, item, start, head), row, length, slab, SIZE)


@Kernel
def attention_backward_key_value_kernel(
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
    """A tile of `dk` and `dv`, summed in registers over every query head of its group."""
    item, key_head, slab, first_key, key_start, keys, start, length = locate(
        (key_bounds, key_tokens), (query_bounds, tokens), sequences, KEYS, HEADS // GROUP, (SIZE + BLOCK - 1) // BLOCK
    )
    k_rows, v_rows = rows_of(key, item, key_start, key_head), rows_of(value, item, key_start, key_head)
    column, lane, scale_log2 = first_key + tl.arange(0, KEYS), tl.arange(0, QUERIES), scale * LOG2_E
    k, v = load_tile(k_rows, column, keys, slab, SIZE, BLOCK), load_tile(v_rows, column, keys, slab, SIZE, BLOCK)
    if seed is not None:
        own_noise = key_noise(tl.load(seed).to(tl.uint32), column)
    dk, dv = tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((KEYS, BLOCK), tl.float32)
    # Only the diagonal is masked. A key past the end spoils its own row alone, and a query there is all zeros.
    if CAUSAL:
        ends = first_key, tl.minimum(first_key + (KEYS + QUERIES - 1) // QUERIES * QUERIES, length), length
    else:
        ends = 0, 0, length
    for member in range(GROUP):
        head = key_head * GROUP + member
        q_rows, do_rows = rows_of(query, item, start, head), rows_of(grad_out, item, start, head)
        head_mask = None if visible is None else _head_mask(visible, item, head)
        for run in tl.static_range(0 if CAUSAL else 1, 2):
            for first in tl.range(ends[run], ends[run + 1], QUERIES, num_stages=None if run else 1):
                q_here, do_here, left = rows_from(q_rows, first), rows_from(do_rows, first), length - first
                # One wide load. Triton would have every thread fetch its own part of four separate vectors.
                at = records + (head * per_head + item * tokens + start + first) * 4
                record = load(at + (lane[:, None] * 4 + tl.arange(0, 4)), lane[:, None] < left)
                normalizers, others = tl.split(tl.reshape(record, QUERIES, 2, 2))
                lse, inverse_sum = tl.split(normalizers)
                delta, noise = tl.split(others)
                q, do = (
                    load_tile(q_here, lane, left, slab, SIZE, BLOCK),
                    load_tile(do_here, lane, left, slab, SIZE, BLOCK),
                )
                scores = head_dot(k, q, 1.0, (k_rows, column, keys), (q_here, lane, left), SIZE, PRECISION)
                dp = head_dot(v, do, 1.0, (v_rows, column, keys), (do_here, lane, left), SIZE, PRECISION)
                scores = _mask_scores(
                    scores, head_mask, (first + lane[None, :], column[:, None], length, keys), 1 - run, CAUSAL
                )
                p = exp2_scores(scores, scale_log2, lse[None, :])
                if q.dtype == tl.float32:
                    p *= inverse_sum[None, :]
                kept_p = p
                if seed is not None:
                    keep = own_noise[:, None] * noise.to(tl.int32, bitcast=True)[None, :] >= threshold.to(tl.int32)
                    kept_p, dp = tl.where(keep, p, factor * 0.0), tl.where(keep, dp, 0.0)
                dk, dv = add_key_value_gradients(dk, dv, p, kept_p, dp, delta, q, do, PRECISION)
    store_tile(dk * (scale * factor), rows_of(grad_key, item, key_start, key_head), column, keys, slab, SIZE)
    store_tile(dv * factor, rows_of(grad_value, item, key_start, key_head), column, keys, slab, SIZE)


@Kernel
def attention_forward_check_kernel(bounds: tl.tensor, sequences: tl.int64, tokens: tl.int64) -> None:
    """Checks `cu_seqlens` with no host sync. It stands apart because asserts would slow the other kernels down."""
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    start = tl.load(bounds + index, mask=index <= sequences, other=0)
    end = tl.where(index < sequences, tl.load(bounds + index + 1, mask=index < sequences, other=0), tokens)
    tl.device_assert((start <= end) & ((index > 0) | (start == 0)), "cu_seqlens must rise from 0 to at most the tokens")
