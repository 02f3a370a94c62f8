"""The kernels of ranged attention. They are flash attention's, with each tile's loop bounded by its rows' ranges.

Tiles are cut from the packed row with no regard for documents, so the grid depends on the tokens alone. Each kernel has
one pipelined loop, which is what short documents need, and a branch in it skips the mask where every row sees all.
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
from torchweld._core.kernels import LOG2_E, load, tanh
from torchweld._core.launch import Kernel
from torchweld._core.softmax_kernels import LOWEST, add_scores, exp2_scores, reciprocal_or_zero
from torchweld._ops.attention.ranged.tiles import (
    load_ranges,
    load_records,
    locate,
    queries_that_see_all,
    span_of,
    store_records,
    visited_keys,
)
from torchweld._ops.attention.varlen.noise_kernels import key_noise, query_noise, tile_noise


@triton.jit
def _capped(products: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tuple:
    """The scores before their last factor, and their slope. That factor is `cap` if there is one, or else `scale`."""
    if cap is None:
        scores, slope = products, 1.0
    else:
        scores = tanh(products * (scale / cap))
        slope = 1.0 - scores * scores
    return scores, slope


@triton.jit
def _within(scores: tl.tensor, key: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where((key >= start) & (key < end), scores, -float("inf"))


@Kernel
def ranged_attention_forward_kernel(
    statistics: tl.tensor,
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ranges: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    cap: tl.tensor,
    tokens: tl.int64,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of queries passes over the keys that any of them sees, under an online softmax.

    `statistics` gets each query's `lse` in base 2. In fp32 that would lose accuracy where scores are large, so there
    `lse` is the maximum alone, and a second plane holds the inverse of the sum.
    """
    head, slab, first = locate(tokens, QUERIES, HEADS, (SIZE + BLOCK - 1) // BLOCK, True)
    row, lane, length = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), tokens.to(tl.int32)
    q_rows = rows_of(query, 0, 0, head)
    k_rows, v_rows = rows_of(key, 0, 0, head // GROUP), rows_of(value, 0, 0, head // GROUP)
    q = load_tile(q_rows, row, length, slab, SIZE, BLOCK)
    start, end = load_ranges(ranges, row, tokens)
    low, high, inner_low, inner_high = visited_keys(start, end, length, seed)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, row.to(tl.int64) * HEADS + head)
    scale_log2 = (scale if cap is None else cap) * LOG2_E
    row_max, row_sum = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first_key in tl.range(low, high, KEYS):
        k_here, left = rows_from(k_rows, first_key), high - first_key
        k = load_tile(k_here, lane, left, slab, SIZE, BLOCK)
        products = head_dot(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
        scores = _capped(products, scale, cap)[0]
        if (first_key < inner_low) | (first_key + KEYS > inner_high):
            scores = _within(scores, lane[None, :], (start - first_key)[:, None], (end - first_key)[:, None])
        row_max, row_sum, p, rescale = add_scores(row_max, row_sum, scores, scale_log2)
        if seed is not None:
            random = tile_noise(seed_word, noise, first_key, KEYS)
            # With a constant zero, the compiler would choose after rounding, in thrice the instructions.
            p = tl.where(random >= threshold.to(tl.int32), p, factor * 0.0)
        v = load_tile(rows_from(v_rows, first_key), lane, left, slab, SIZE, BLOCK)
        acc = add_values(acc, rescale, p, v, PRECISION)
    inverse_sum, sees, at = reciprocal_or_zero(row_sum), start < end, head * tokens + row
    result = tl.where(sees[:, None], acc * (factor * inverse_sum)[:, None], 0.0)
    store_tile(result, rows_of(out, 0, 0, head), row, length, slab, SIZE)
    if q.dtype == tl.float32:
        tl.store(statistics + HEADS * tokens + at, tl.where(sees, inverse_sum, 0.0), mask=row < length)
        lse = row_max
    else:
        lse = row_max + tl.log2(tl.where(row_sum == 0, 1.0, row_sum))
    tl.store(statistics + at, tl.where(sees, lse, float("inf")), mask=row < length)


@Kernel
def ranged_attention_backward_query_kernel(
    statistics: tl.tensor,
    records: tl.tensor,
    grad_query: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ranges: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    cap: tl.tensor,
    tokens: tl.int64,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of `dq`, from probabilities that are computed again. It leaves a record of each query for the keys.

    A row of `ds` sums to zero, so its sum is the error that `delta` has from the rounded output. The keys get `delta`
    without it. Where attention is so sharp that the error would outweigh `dq`, the tile is done again.
    """
    slabs: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    head, slab, first = locate(tokens, QUERIES, HEADS, slabs, True)
    row, lane, length = first + tl.arange(0, QUERIES), tl.arange(0, KEYS), tokens.to(tl.int32)
    q_rows, do_rows, out_rows = rows_of(query, 0, 0, head), rows_of(grad_out, 0, 0, head), rows_of(out, 0, 0, head)
    k_rows, v_rows = rows_of(key, 0, 0, head // GROUP), rows_of(value, 0, 0, head // GROUP)
    at, live = head * tokens + row, row < length
    start, end = load_ranges(ranges, row, tokens)
    q, do = load_tile(q_rows, row, length, slab, SIZE, BLOCK), load_tile(do_rows, row, length, slab, SIZE, BLOCK)
    delta, lse = tl.zeros((QUERIES,), tl.float32), tl.load(statistics + at, mask=live, other=float("inf"))
    for part in range(slabs):
        o = load_tile(out_rows, row, length, part, SIZE, BLOCK).to(tl.float32)
        delta += tl.sum(o * (do if slabs == 1 else load_tile(do_rows, row, length, part, SIZE, BLOCK)), 1)
    delta /= tl.maximum(factor, 1.0)
    low, high, inner_low, inner_high = visited_keys(start, end, length, seed)
    inverse_sum, noise = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.int32)
    if q.dtype == tl.float32:
        inverse_sum = load(statistics + HEADS * tokens + at, live)
    if seed is not None:
        seed_word, noise = tl.load(seed).to(tl.uint32), query_noise(seed, row.to(tl.int64) * HEADS + head)
    scale_log2 = (scale if cap is None else cap) * LOG2_E
    dq, passes_left, has_choice = tl.zeros((QUERIES, BLOCK), tl.float32), 3, end - start > 1
    while passes_left > 0:
        dq = tl.zeros((QUERIES, BLOCK), tl.float32)
        ds_sum, ds_size = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES,), tl.float32)
        for first_key in tl.range(low, high, KEYS):
            k_here, v_here, left = rows_from(k_rows, first_key), rows_from(v_rows, first_key), high - first_key
            k, v = load_tile(k_here, lane, left, slab, SIZE, BLOCK), load_tile(v_here, lane, left, slab, SIZE, BLOCK)
            products = head_dot(q, k, 1.0, (q_rows, row, length), (k_here, lane, left), SIZE, PRECISION)
            dp = head_dot(do, v, 1.0, (do_rows, row, length), (v_here, lane, left), SIZE, PRECISION)
            scores, slope = _capped(products, scale, cap)
            if (first_key < inner_low) | (first_key + KEYS > inner_high):
                scores = _within(scores, lane[None, :], (start - first_key)[:, None], (end - first_key)[:, None])
            p = exp2_scores(scores, scale_log2, lse[:, None])
            if q.dtype == tl.float32:
                p *= inverse_sum[:, None]
            if seed is not None:
                dp = tl.where(tile_noise(seed_word, noise, first_key, KEYS) >= threshold.to(tl.int32), dp, 0.0)
            ds = p * (dp - delta[:, None])
            ds_sum, ds_size = ds_sum + tl.sum(ds, 1), ds_size + tl.sum(tl.abs(ds), 1)
            dq = add_query_gradient(dq, p * slope, dp, delta, k, PRECISION)[0]
        delta += ds_sum
        error_dominates = tl.sum(tl.where(has_choice, 8 * tl.abs(ds_sum) - ds_size, 0.0)) > 0
        passes_left = tl.where(error_dominates, passes_left - 1, 0)
    store_records(records, at, live, lse, inverse_sum, tl.where(start < end, delta, 0.0), noise, start, end)
    dq = tl.where(has_choice[:, None], dq * (scale * factor), 0.0)
    store_tile(dq, rows_of(grad_query, 0, 0, head), row, length, slab, SIZE)


@Kernel
def ranged_attention_backward_key_value_kernel(
    records: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_out: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ranges: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    cap: tl.tensor,
    tokens: tl.int64,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of `dk` and `dv`, summed in registers over the queries in its keys' runs and every head of its group."""
    key_head, slab, first_key = locate(tokens, KEYS, HEADS // GROUP, (SIZE + BLOCK - 1) // BLOCK, False)
    column, lane, length = first_key + tl.arange(0, KEYS), tl.arange(0, QUERIES), tokens.to(tl.int32)
    k_rows, v_rows = rows_of(key, 0, 0, key_head), rows_of(value, 0, 0, key_head)
    run_start, run_end = load_ranges(ranges + 2 * tokens, column, tokens)
    k, v = load_tile(k_rows, column, length, slab, SIZE, BLOCK), load_tile(v_rows, column, length, slab, SIZE, BLOCK)
    low, high = span_of(run_start, run_end, length)
    inner_low, inner_high = queries_that_see_all(ranges, tokens, low, high, first_key, first_key + KEYS)
    if seed is not None:
        own_noise = key_noise(tl.load(seed).to(tl.uint32), column)
    scale_log2 = (scale if cap is None else cap) * LOG2_E
    dk, dv = tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((KEYS, BLOCK), tl.float32)
    for turn in tl.range(tl.cdiv(tl.maximum(high - low, 0), QUERIES) * GROUP):
        head, first = key_head * GROUP + turn % GROUP, low + turn // GROUP * QUERIES
        q_here, do_here = rows_from(rows_of(query, 0, 0, head), first), rows_from(rows_of(grad_out, 0, 0, head), first)
        left = high - first
        lse, inverse_sum, delta, noise, start, end = load_records(records, head * tokens + first, lane, left)
        q, do = load_tile(q_here, lane, left, slab, SIZE, BLOCK), load_tile(do_here, lane, left, slab, SIZE, BLOCK)
        products = head_dot(k, q, 1.0, (k_rows, column, length), (q_here, lane, left), SIZE, PRECISION)
        dp = head_dot(v, do, 1.0, (v_rows, column, length), (do_here, lane, left), SIZE, PRECISION)
        scores, slope = _capped(products, scale, cap)
        if (first < inner_low) | (first + QUERIES > inner_high):
            scores = _within(scores, column[:, None], start[None, :], end[None, :])
        p = exp2_scores(scores, scale_log2, lse[None, :])
        if q.dtype == tl.float32:
            p *= inverse_sum[None, :]
        kept_p = p
        if seed is not None:
            keep = own_noise[:, None] * noise[None, :] >= threshold.to(tl.int32)
            kept_p, dp = tl.where(keep, p, factor * 0.0), tl.where(keep, dp, 0.0)
        dk, dv = add_key_value_gradients(dk, dv, p * slope, kept_p, dp, delta, q, do, PRECISION)
    seen = (run_start < run_end)[:, None]
    store_tile(
        tl.where(seen, dk * (scale * factor), 0.0), rows_of(grad_key, 0, 0, key_head), column, length, slab, SIZE
    )
    store_tile(tl.where(seen, dv * factor, 0.0), rows_of(grad_value, 0, 0, key_head), column, length, slab, SIZE)
