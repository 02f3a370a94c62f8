"""The block-sparse attention kernels: flash attention along a list of blocks.

The lists are made on the device for each call, so a layout may change on every step with no sync. Backward is one pass
by queries and one by keys, with no atomics. The pass by keys works on transposed scores, which then feed its products
straight from registers. A head wider than `WIDTH` is cut into slabs, as in packed attention.
"""

import triton
import triton.language as tl

from torchweld._core.attention_kernels import (
    add_key_value_gradients,
    add_query_gradient,
    add_values,
    head_dot,
    load_tile,
    rows_of,
    store_tile,
)
from torchweld._core.kernels import LOG2_E, keep_mask, random_bits
from torchweld._core.launch import Kernel
from torchweld._core.softmax_kernels import (
    LOWEST,
    add_scores,
    exp2_scores,
    reciprocal_or_zero,
)
from torchweld._ops.blocksparse.attention.list_kernels import (
    next_blocks,
    open_list,
    step_tokens,
)


@triton.jit
def _locate(
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    SLABS: tl.constexpr,
    OWN: tl.constexpr,
    BLOCK: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tuple:
    """This program's sample, head, first token and slab. A head's programs run together, and share it in L2."""
    tiles = blocks.to(tl.int32) * (BLOCK // OWN)
    tile, plane = tl.program_id(0) // SLABS % tiles, (tl.program_id(0) // SLABS // tiles).to(tl.int64)
    if LAST_FIRST:
        tile = tiles - 1 - tile
    return plane // HEADS, plane % HEADS, tile * OWN, tl.program_id(0) % SLABS


@triton.jit
def _plane(tensor: tl.tuple, sample: tl.tensor, head: tl.tensor) -> tuple:
    return rows_of(tensor, sample, 0, head)


@triton.jit
def _load(place: tl.tuple, slab: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr) -> tl.tensor:
    plane, token, length = place
    if RAGGED or SIZE % WIDTH != 0:
        values = load_tile(plane, token, length, slab, SIZE, WIDTH)
    else:
        values = tl.load(plane[0] + token[:, None].to(tl.int64) * plane[1] + slab * WIDTH + tl.arange(0, WIDTH))
    return values


@triton.jit
def _store(values: tl.tensor, place: tl.tuple, slab: tl.tensor, SIZE: tl.constexpr) -> None:
    store_tile(values, place[0], place[1], place[2], slab, SIZE)


@triton.jit
def _key_count(key_lengths: tl.tensor, sample: tl.tensor, keys: tl.tensor) -> tl.tensor:
    if key_lengths is not None:
        keys = tl.maximum(tl.minimum(tl.load(key_lengths + sample), keys), 0)
    return keys.to(tl.int32)


@triton.jit
def _apply_masks(
    scores: tl.tensor,
    masks: tl.tuple,
    cell: tl.tensor,
    real: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`masks` are the blocks' masks, and each cell of the layout's place among them."""
    block = tl.load(masks[1] + cell, mask=real, other=0).to(tl.int64)
    visible = tl.load(masks[0] + block * (BLOCK * BLOCK) + row % BLOCK * BLOCK + column % BLOCK)
    return tl.where(visible != 0, scores, -float("inf"))


@triton.jit
def _mask_keys(
    scores: tl.tensor,
    masks: tl.tensor,
    own: tl.tuple,
    column: tl.tensor,
    last_block: tl.tensor,
    keys: tl.tensor,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Most steps lie before the diagonal and the last key, and skip the comparisons."""
    first, row, first_cell = own
    row, column = row[:, None], column[None, :]
    if masks is not None:
        scores = _apply_masks(scores, masks, first_cell + column // BLOCK, column < keys, row, column, BLOCK)
    if CAUSAL:
        if (last_block + 1) * BLOCK > tl.minimum(first, keys):
            scores = tl.where(column <= tl.minimum(row, keys - 1), scores, -float("inf"))
    elif RAGGED:  # noqa: SIM102
        if (last_block + 1) * BLOCK > keys:
            scores = tl.where(column < keys, scores, -float("inf"))
    return scores


@triton.jit
def _kept(seed: tl.tensor, threshold: tl.tensor, row: tl.tensor, group: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """`keep_mask` for groups of eight keys that need not be adjacent."""
    bits = random_bits(tl.load(seed), row[:, None] * ((keys + 7) // 8) + group[None, :], 0)
    return tl.reshape(bits, row.shape[0], group.shape[0] * 8) >= threshold.to(tl.int32)


@Kernel.named(lambda grad_out: f"block_sparse_attention_{'forward' if grad_out is None else 'backward_query'}_kernel")
def by_queries_kernel(
    lses: tl.tensor,
    inverse_sums: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_query: tl.tensor,
    deltas: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lists: tl.tensor,
    masks: tl.tensor,
    key_lengths: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    queries: tl.int64,
    padded_keys: tl.int64,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
    HEADS: tl.constexpr,
    LAYOUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile of queries walks its list of key blocks, reading the next blocks' indices a step ahead.

    Forward writes `out` and `lses`. With `grad_out` it reads them, and writes `grad_query` and `deltas`.
    """
    slabs: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    query_blocks, key_blocks, scale_log2 = tl.cdiv(queries, BLOCK), tl.cdiv(padded_keys, BLOCK), scale * LOG2_E
    sample, head, first, slab = _locate(query_blocks, HEADS, slabs, OWN, BLOCK, CAUSAL)
    row, keys = first + tl.arange(0, OWN), _key_count(key_lengths, sample, padded_keys)
    at = (sample * HEADS + head) * query_blocks * BLOCK + row
    index = head % LAYOUTS * query_blocks + first // BLOCK
    listed, blocks, steps = open_list(lists, index, key_blocks, STEP, BLOCK)
    k_plane, v_plane = _plane(key, sample, head // GROUP), _plane(value, sample, head // GROUP)
    q_place, out_place = (_plane(query, sample, head), row, queries), (_plane(out, sample, head), row, queries)
    q = _load(q_place, slab, SIZE, WIDTH, RAGGED)
    acc = tl.zeros((OWN, WIDTH), tl.float32)
    if grad_out is None:
        row_max, row_sum = tl.full((OWN,), LOWEST, tl.float32), tl.zeros((OWN,), tl.float32)
    else:
        do_place = _plane(grad_out, sample, head), row, queries
        do, o = _load(do_place, slab, SIZE, WIDTH, RAGGED), _load(out_place, slab, SIZE, WIDTH, RAGGED)
        # From the same kind of product as `dp`, so that they cancel exactly where one key takes all the weight.
        do_o = head_dot(do, o, 1.0, do_place, out_place, SIZE, PRECISION)
        delta = tl.sum(tl.where(row[:, None] == row[None, :], do_o, 0.0), 1)
        lse = tl.load(lses + at)
        if inverse_sums is not None:
            inverse_sum = tl.load(inverse_sums + at)
            ds_sum, mean_key = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for step in range(steps):
        column = step_tokens(blocks, step, STEP, BLOCK, 1)
        k_place, v_place = (k_plane, column, keys), (v_plane, column, keys)
        k, v = _load(k_place, slab, SIZE, WIDTH, RAGGED), _load(v_place, slab, SIZE, WIDTH, RAGGED)
        scores = _mask_keys(
            head_dot(q, k, 1.0, q_place, k_place, SIZE, PRECISION), masks, (first, row, index * key_blocks), column,
            blocks[len(blocks) - 1], keys, CAUSAL, RAGGED, BLOCK,
        )  # fmt: skip
        if seed is not None:
            random_row = (sample * HEADS + head) * queries + row
            kept = _kept(seed, threshold, random_row, step_tokens(blocks, step, STEP, BLOCK, 8), padded_keys)
        if grad_out is None:
            row_max, row_sum, p, rescale = add_scores(row_max, row_sum, scores, scale_log2)
            if seed is not None:
                p = tl.where(kept, p, 0.0)
            acc = add_values(acc, rescale, p, v, PRECISION)
        else:
            dp = head_dot(do, v, 1.0, do_place, v_place, SIZE, PRECISION)
            if seed is not None:
                dp = tl.where(kept, dp * factor, 0.0)
            p = exp2_scores(scores, scale_log2, lse[:, None])
            acc, ds = add_query_gradient(acc, p, dp, delta, k, PRECISION)
            if inverse_sums is not None:
                ds_sum += tl.sum(ds, 1)
                mean_key = tl.dot(p, k, mean_key, input_precision=PRECISION)
        blocks = next_blocks(listed, step, STEP, BLOCK)
    if grad_out is None:
        inverse_sum = reciprocal_or_zero(row_sum)
        _store(acc * (factor * inverse_sum)[:, None], out_place, slab, SIZE)
        if inverse_sums is None:
            row_max += tl.log2(row_sum)
        else:
            tl.store(inverse_sums + at, inverse_sum)
        # An infinite `lse` gives no weight to a row that sees no key, or is past the end.
        tl.store(lses + at, tl.where((row_sum == 0) | (row >= queries), float("inf"), row_max))
    else:
        if inverse_sums is not None:  # A row of `ds` sums to zero. In fp32, the output's rounding is taken out.
            delta += ds_sum * inverse_sum
            acc = (acc - (ds_sum * inverse_sum)[:, None] * mean_key) * inverse_sum[:, None]
        tl.store(deltas + at, delta)
        _store(acc * scale, (_plane(grad_query, sample, head), row, queries), slab, SIZE)


@Kernel
def block_sparse_attention_backward_key_value_kernel(
    lses: tl.tensor,
    inverse_sums: tl.tensor,
    grad_out: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    deltas: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lists: tl.tensor,
    masks: tl.tensor,
    key_lengths: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    scale: tl.float32,
    queries: tl.int64,
    padded_keys: tl.int64,
    CAUSAL: tl.constexpr,
    RAGGED: tl.constexpr,
    HEADS: tl.constexpr,
    LAYOUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A tile of `dk` and `dv`, summed in registers over its list of query blocks for every head of its group."""
    query_blocks, key_blocks, scale_log2 = tl.cdiv(queries, BLOCK), tl.cdiv(padded_keys, BLOCK), scale * LOG2_E
    sample, key_head, first, slab = _locate(key_blocks, HEADS // GROUP, (SIZE + WIDTH - 1) // WIDTH, OWN, BLOCK, False)
    column, keys = first + tl.arange(0, OWN), _key_count(key_lengths, sample, padded_keys)
    k_place, v_place = (_plane(key, sample, key_head), column, keys), (_plane(value, sample, key_head), column, keys)
    k, v = _load(k_place, slab, SIZE, WIDTH, RAGGED), _load(v_place, slab, SIZE, WIDTH, RAGGED)
    dk, dv = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    length = queries.to(tl.int32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        q_plane, do_plane = _plane(query, sample, head), _plane(grad_out, sample, head)
        at = (sample * HEADS + head) * query_blocks * BLOCK
        listed, blocks, steps = open_list(
            lists, head % LAYOUTS * key_blocks + first // BLOCK, query_blocks, STEP, BLOCK
        )
        for step in range(tl.where(first < keys, steps, 0)):
            row = step_tokens(blocks, step, STEP, BLOCK, 1)
            q_place, do_place = (q_plane, row, length), (do_plane, row, length)
            q, do = _load(q_place, slab, SIZE, WIDTH, RAGGED), _load(do_place, slab, SIZE, WIDTH, RAGGED)
            if STEP > BLOCK:
                real = row < query_blocks.to(tl.int32) * BLOCK
                lse = tl.where(real, tl.load(lses + at + row, mask=real, other=0.0), float("inf"))
                delta = tl.load(deltas + at + row, mask=real, other=0.0)
            else:
                lse, delta = tl.load(lses + at + row), tl.load(deltas + at + row)
            scores = head_dot(k, q, 1.0, k_place, q_place, SIZE, PRECISION)
            if masks is not None:
                cell = (head % LAYOUTS * query_blocks + row[None, :] // BLOCK) * key_blocks + first // BLOCK
                scores = _apply_masks(scores, masks, cell, row[None, :] < length, row[None, :], column[:, None], BLOCK)
            if CAUSAL:  # noqa: SIM102
                if blocks[0] == first // BLOCK:
                    scores = tl.where(column[:, None] <= row[None, :], scores, -float("inf"))
            p = exp2_scores(scores, scale_log2, lse[None, :])
            if inverse_sums is not None:
                p *= tl.load(inverse_sums + at + row, mask=row < length, other=0.0)[None, :]
            dp, kept_p = head_dot(v, do, 1.0, v_place, do_place, SIZE, PRECISION), p
            if seed is not None:
                random_row = (sample * HEADS + head) * queries + row[:, None]
                kept = tl.trans(keep_mask(seed, threshold, random_row, first, padded_keys, OWN))
                dp, kept_p = tl.where(kept, dp * factor, 0.0), tl.where(kept, p, 0.0)
            dk, dv = add_key_value_gradients(dk, dv, p, kept_p, dp, delta, q, do, PRECISION)
            blocks = next_blocks(listed, step, STEP, BLOCK)
    # Keys past the end were not hidden above, which spoiled only their own rows.
    live = column[:, None] < keys
    dk, dv = tl.where(live, dk, 0.0), tl.where(live, dv, 0.0)
    _store(dk * scale, (_plane(grad_key, sample, key_head), column, padded_keys), slab, SIZE)
    _store(dv * factor, (_plane(grad_value, sample, key_head), column, padded_keys), slab, SIZE)
