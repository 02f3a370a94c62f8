"""The block-sparse attention kernels: flash attention along a list of blocks.

The lists are made on the device for each call, so a layout may change on every step with no sync. Backward is one pass
by queries and one by keys, with no atomics. The pass by keys works on transposed scores, which then feed its products
straight from registers. A head wider than `WIDTH` is cut into slabs, as in packed attention.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, keep_mask, random_bits
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.precision import dot_precision
from torchweld._core.random import dropout_levels
from torchweld._ops.attention.varlen.tiles import load_tile, pair, rows_of, slab_width, store_tile, strided
from torchweld._ops.blocksparse.attention import tiling
from torchweld._ops.blocksparse.matmul.kernels import choose, scalars

# A list is its length, its blocks, and then this many blocks past the end, for a last short step and the read ahead.
_PADDING = tl.constexpr(16)


@Kernel
def _list_blocks(
    lists: tl.tensor,
    layout: tl.tensor,
    head_stride: tl.int64,
    own_stride: tl.int64,
    other_stride: tl.int64,
    own_blocks: tl.int64,
    other_blocks: tl.int64,
    causal_sign: tl.int64,
) -> None:
    """`causal_sign` is 1 to drop the blocks after a list's own, -1 for those before it, and 0 for none."""
    head, own = tl.program_id(0).to(tl.int64) // own_blocks, tl.program_id(0).to(tl.int64) % own_blocks
    lists += tl.program_id(0).to(tl.int64) * (other_blocks + 1 + _PADDING)
    count = 0
    for first in range(0, other_blocks, 256):
        other = first + tl.arange(0, 256)
        wanted = (other < other_blocks) & ((other - own) * causal_sign <= 0)
        stored = tl.load(layout + head * head_stride + own * own_stride + other * other_stride, mask=wanted, other=0)
        stored = (stored != 0).to(tl.int32)
        tl.store(lists + count + tl.cumsum(stored, 0), other, mask=stored != 0)
        count += tl.sum(stored)
    tl.store(lists, count)
    tl.store(lists + 1 + count + tl.arange(0, _PADDING), other_blocks)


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
def _fetch(
    place: tl.tuple, slab: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    plane, token, length = place
    if RAGGED or SIZE % WIDTH != 0:
        values = load_tile(plane, token, length, slab, SIZE, WIDTH)
    else:
        values = tl.load(plane[0] + token[:, None].to(tl.int64) * plane[1] + slab * WIDTH + tl.arange(0, WIDTH))
    return values


@triton.jit
def _put(values: tl.tensor, place: tl.tuple, slab: tl.tensor, SIZE: tl.constexpr) -> None:
    store_tile(values, place[0], place[1], place[2], slab, SIZE)


@triton.jit
def _key_count(key_lengths: tl.tensor, sample: tl.tensor, keys: tl.tensor) -> tl.tensor:
    if key_lengths is not None:
        keys = tl.maximum(tl.minimum(tl.load(key_lengths + sample), keys), 0)
    return keys.to(tl.int32)


@triton.jit
def _open(
    lists: tl.tensor, index: tl.tensor, other_blocks: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> tuple:
    """A list's blocks, the first step's, and how many steps it has."""
    listed = lists + index * (other_blocks + 1 + _PADDING) + 1
    return listed, scalars(listed, (STEP + BLOCK - 1) // BLOCK), tl.cdiv(tl.load(listed - 1) * BLOCK, STEP)


@triton.jit
def _tokens(
    blocks: tl.tuple, step: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """A step's tokens, counted in groups of `UNIT`."""
    lane, per_block = tl.arange(0, STEP // UNIT), BLOCK // UNIT
    start = step % ((BLOCK + STEP - 1) // STEP) * (STEP // UNIT)
    return choose(blocks, lane // per_block, 0, 1) * per_block + start + lane % per_block


@triton.jit
def _following(listed: tl.tensor, step: tl.tensor, STEP: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    depth: tl.constexpr = (STEP + BLOCK - 1) // BLOCK
    return scalars(listed + (step + 1) // ((BLOCK + STEP - 1) // STEP) * depth, depth)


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
def _hide_keys(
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


@Kernel
def _by_queries(
    shifts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    grad_out: tl.tensor,
    grad_query: tl.tensor,
    means: tl.tensor,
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
    """Forward writes `out` and the rows' terms. With `grad_out` it reads them, and writes `grad_query` and `means`."""
    slabs: tl.constexpr = (SIZE + WIDTH - 1) // WIDTH
    query_blocks, key_blocks, gain = tl.cdiv(queries, BLOCK), tl.cdiv(padded_keys, BLOCK), scale * LOG2_E
    sample, head, first, slab = _locate(query_blocks, HEADS, slabs, OWN, BLOCK, CAUSAL)
    row, keys = first + tl.arange(0, OWN), _key_count(key_lengths, sample, padded_keys)
    at = (sample * HEADS + head) * query_blocks * BLOCK + row
    index = head % LAYOUTS * query_blocks + first // BLOCK
    listed, blocks, steps = _open(lists, index, key_blocks, STEP, BLOCK)
    k_plane, v_plane = _plane(key, sample, head // GROUP), _plane(value, sample, head // GROUP)
    q_place, out_place = (_plane(query, sample, head), row, queries), (_plane(out, sample, head), row, queries)
    q = _fetch(q_place, slab, SIZE, WIDTH, RAGGED)
    total = tl.zeros((OWN, WIDTH), tl.float32)
    if grad_out is None:
        peak, mass = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    else:
        do_place = _plane(grad_out, sample, head), row, queries
        do, produced = _fetch(do_place, slab, SIZE, WIDTH, RAGGED), _fetch(out_place, slab, SIZE, WIDTH, RAGGED)
        # From the same kind of product as `upstream`, so that they cancel exactly where one key takes all the weight.
        overlaps = pair(do, produced, 1.0, do_place, out_place, SIZE, PRECISION)
        mean = tl.sum(tl.where(row[:, None] == row[None, :], overlaps, 0.0), 1)
        shift = tl.load(shifts + at)
        if shares is not None:
            share = tl.load(shares + at)
            shortfall, mean_key = tl.zeros((OWN,), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    for step in range(steps):
        column = _tokens(blocks, step, STEP, BLOCK, 1)
        k_place, v_place = (k_plane, column, keys), (v_plane, column, keys)
        k, v = _fetch(k_place, slab, SIZE, WIDTH, RAGGED), _fetch(v_place, slab, SIZE, WIDTH, RAGGED)
        scores = _hide_keys(
            pair(q, k, 1.0, q_place, k_place, SIZE, PRECISION), masks, (first, row, index * key_blocks), column,
            blocks[len(blocks) - 1], keys, CAUSAL, RAGGED, BLOCK,
        )  # fmt: skip
        if seed is not None:
            random_row = (sample * HEADS + head) * queries + row
            kept = _kept(seed, threshold, random_row, _tokens(blocks, step, STEP, BLOCK, 8), padded_keys)
        if grad_out is None:
            higher = tl.maximum(peak, tl.max(scores, 1) * gain)
            level = tl.where(higher == -float("inf"), 0.0, higher)
            weights, decay = tl.exp2(scores * gain - level[:, None]), tl.exp2(peak - level)
            peak, mass = higher, mass * decay + tl.sum(weights, 1)
            if seed is not None:
                weights = tl.where(kept, weights, 0.0)
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision=PRECISION)
        else:
            upstream = pair(do, v, 1.0, do_place, v_place, SIZE, PRECISION)
            if seed is not None:
                upstream = tl.where(kept, upstream * factor, 0.0)
            weights = tl.exp2(scores * gain - shift[:, None])
            slopes = weights * (upstream - mean[:, None])
            total = tl.dot(slopes.to(k.dtype), k, total, input_precision=PRECISION)
            if shares is not None:
                shortfall += tl.sum(slopes, 1)
                mean_key = tl.dot(weights, k, mean_key, input_precision=PRECISION)
        blocks = _following(listed, step, STEP, BLOCK)
    if grad_out is None:
        share = tl.where(mass == 0, 0.0, tl.div_rn(tl.full(mass.shape, 1.0, tl.float32), mass))
        _put(total * (factor * share)[:, None], out_place, slab, SIZE)
        if shares is None:
            peak += tl.log2(mass)
        else:
            tl.store(shares + at, share)
        # An infinite shift gives no weight to a row that sees no key, or is past the end.
        tl.store(shifts + at, tl.where((mass == 0) | (row >= queries), float("inf"), peak))
    else:
        if shares is not None:  # A row's slopes sum to zero. In fp32, what the output's rounding adds is taken out.
            mean += shortfall * share
            total = (total - (shortfall * share)[:, None] * mean_key) * share[:, None]
        tl.store(means + at, mean)
        _put(total * scale, (_plane(grad_query, sample, head), row, queries), slab, SIZE)


@Kernel
def _by_keys(
    shifts: tl.tensor,
    shares: tl.tensor,
    grad_out: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    means: tl.tensor,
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
    query_blocks, key_blocks, gain = tl.cdiv(queries, BLOCK), tl.cdiv(padded_keys, BLOCK), scale * LOG2_E
    sample, key_head, first, slab = _locate(key_blocks, HEADS // GROUP, (SIZE + WIDTH - 1) // WIDTH, OWN, BLOCK, False)
    column, keys = first + tl.arange(0, OWN), _key_count(key_lengths, sample, padded_keys)
    k_place, v_place = (_plane(key, sample, key_head), column, keys), (_plane(value, sample, key_head), column, keys)
    k, v = _fetch(k_place, slab, SIZE, WIDTH, RAGGED), _fetch(v_place, slab, SIZE, WIDTH, RAGGED)
    key_total, value_total = tl.zeros((OWN, WIDTH), tl.float32), tl.zeros((OWN, WIDTH), tl.float32)
    length = queries.to(tl.int32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        q_plane, do_plane = _plane(query, sample, head), _plane(grad_out, sample, head)
        at = (sample * HEADS + head) * query_blocks * BLOCK
        listed, blocks, steps = _open(lists, head % LAYOUTS * key_blocks + first // BLOCK, query_blocks, STEP, BLOCK)
        for step in range(tl.where(first < keys, steps, 0)):
            row = _tokens(blocks, step, STEP, BLOCK, 1)
            q_place, do_place = (q_plane, row, length), (do_plane, row, length)
            q, do = _fetch(q_place, slab, SIZE, WIDTH, RAGGED), _fetch(do_place, slab, SIZE, WIDTH, RAGGED)
            if STEP > BLOCK:
                real = row < query_blocks.to(tl.int32) * BLOCK
                shift = tl.where(real, tl.load(shifts + at + row, mask=real, other=0.0), float("inf"))
                mean = tl.load(means + at + row, mask=real, other=0.0)
            else:
                shift, mean = tl.load(shifts + at + row), tl.load(means + at + row)
            scores = pair(k, q, 1.0, k_place, q_place, SIZE, PRECISION)
            if masks is not None:
                cell = (head % LAYOUTS * query_blocks + row[None, :] // BLOCK) * key_blocks + first // BLOCK
                scores = _apply_masks(scores, masks, cell, row[None, :] < length, row[None, :], column[:, None], BLOCK)
            if CAUSAL:  # noqa: SIM102
                if blocks[0] == first // BLOCK:
                    scores = tl.where(column[:, None] <= row[None, :], scores, -float("inf"))
            weights = tl.exp2(scores * gain - shift[None, :])
            if shares is not None:
                weights *= tl.load(shares + at + row, mask=row < length, other=0.0)[None, :]
            upstream, kept_weights = pair(v, do, 1.0, v_place, do_place, SIZE, PRECISION), weights
            if seed is not None:
                random_row = (sample * HEADS + head) * queries + row[:, None]
                kept = tl.trans(keep_mask(seed, threshold, random_row, first, padded_keys, OWN))
                upstream, kept_weights = tl.where(kept, upstream * factor, 0.0), tl.where(kept, weights, 0.0)
            value_total = tl.dot(kept_weights.to(do.dtype), do, value_total, input_precision=PRECISION)
            slopes = weights * (upstream - mean[None, :])
            key_total = tl.dot(slopes.to(q.dtype), q, key_total, input_precision=PRECISION)
            blocks = _following(listed, step, STEP, BLOCK)
    # Keys past the end were not hidden above, which spoiled only their own rows.
    live = column[:, None] < keys
    key_total, value_total = tl.where(live, key_total, 0.0), tl.where(live, value_total, 0.0)
    _put(key_total * scale, (_plane(grad_key, sample, key_head), column, padded_keys), slab, SIZE)
    _put(value_total * factor, (_plane(grad_value, sample, key_head), column, padded_keys), slab, SIZE)


def _launch(kernel: Kernel, role: str, own: tuple[Any, ...], *shared: Any) -> None:
    query, key, value, layout, masks, key_lengths, seed, block, scale, is_causal, p = shared
    (samples, heads, queries, size), (key_heads, keys) = query.shape, key.shape[1:3]
    width = slab_width(size, query.itemsize)
    tile = tiling.tile(block, width, query.itemsize, role)
    walked, walked_heads, sign = (layout.mT, key_heads, -1) if role == "keys" else (layout, heads, 1)
    layouts, own_blocks, other_blocks = walked.shape
    lists = layout.new_empty(layouts * own_blocks, other_blocks + 1 + _PADDING.value, dtype=torch.int32)
    _list_blocks(len(lists), lists, walked, *walked.stride(), own_blocks, other_blocks, sign * is_causal)
    if masks is not None:
        places = (layout.flatten().cumsum(0, dtype=torch.int32) - 1).clamp_(0, len(masks) - 1)
        masks = (masks.contiguous(), places) if len(masks) else None
    ragged = bool(queries % block or keys % block or tile.step > block or key_lengths is not None)
    kernel(
        samples * walked_heads * own_blocks * (block // tile.own) * cdiv(size, width), *own, strided(query),
        strided(key), strided(value), lists, masks, dense(key_lengths), seed, *dropout_levels(p), scale, queries,
        keys, CAUSAL=is_causal, RAGGED=ragged, HEADS=heads, LAYOUTS=layouts, GROUP=heads // key_heads, SIZE=size,
        PRECISION=dot_precision(), BLOCK=block, OWN=tile.own, STEP=tile.step, WIDTH=width, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip


def block_attention_forward(outputs: tuple[Tensor, Tensor, Tensor | None], *shared: Any) -> None:
    _launch(_by_queries, "forward", (*outputs[1:], strided(outputs[0]), None, None, None), *shared)


def block_attention_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    out: Tensor,
    shifts: Tensor,
    shares: Tensor | None,
    *shared: Any,
) -> None:
    grad_query, grad_key, grad_value = map(strided, outputs)
    terms, upstream = (dense(shifts), dense(shares)), strided(grad_out)
    means = shifts.new_empty(shifts.shape)
    _launch(_by_queries, "queries", (*terms, strided(out), upstream, grad_query, means), *shared)
    _launch(_by_keys, "keys", (*terms, upstream, grad_key, grad_value, means), *shared)
