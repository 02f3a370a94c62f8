"""Which sequence, head and tile an attention program works on.

The queries and the keys each have `(bounds, tokens)`. Without bounds the sequences lie along the batch, and each has
`tokens` tokens.
"""

import triton
import triton.language as tl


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
