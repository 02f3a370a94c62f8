"""Which tile a program of ranged attention works on, what it visits, and the records that backward passes along."""

import triton
import triton.language as tl

from torchweld._ops.attention.varlen.reference import PERIOD

RECORD_WORDS = 8
_PERIOD, _WORDS = tl.constexpr(PERIOD), tl.constexpr(RECORD_WORDS)
_SCANNED = tl.constexpr(1024)


@triton.jit
def locate(
    tokens: tl.tensor, TILE: tl.constexpr, HEADS: tl.constexpr, SLABS: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tuple:
    """This program's head, slab and first token. Under a causal mask, the longest loops should start first."""
    slab, place = tl.program_id(0) % SLABS, tl.program_id(0) // SLABS
    tile = place // HEADS
    if LAST_FIRST:
        tile = (tokens.to(tl.int32) - 1) // TILE - tile
    return place % HEADS, slab, tile * TILE


@triton.jit
def load_ranges(ranges: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tuple:
    """Starts and ends, cut to the tokens that there are."""
    length = tokens.to(tl.int32)
    start = tl.load(ranges + token, mask=token < length, other=0)
    end = tl.load(ranges + tokens + token, mask=token < length, other=0)
    return tl.minimum(tl.maximum(start, 0), length), tl.minimum(tl.maximum(end, 0), length)


@triton.jit
def span_of(start: tl.tensor, end: tl.tensor, length: tl.tensor) -> tuple:
    """The shortest run that holds all the ranges. Empty ones do not count."""
    return tl.min(tl.where(start < end, start, length)), tl.max(tl.where(start < end, end, 0))


@triton.jit
def visited_keys(start: tl.tensor, end: tl.tensor, length: tl.tensor, seed: tl.tensor) -> tuple:
    """The keys that any of these queries sees, and those that all see. Queries that see none do not count."""
    low, high = span_of(start, end, length)
    if seed is not None:
        low = low // _PERIOD * _PERIOD
    return low, high, tl.max(tl.where(start < end, start, 0)), tl.min(tl.where(start < end, end, length))


@triton.jit
def queries_that_see_all(
    ranges: tl.tensor, tokens: tl.tensor, low: tl.tensor, high: tl.tensor, first_key: tl.tensor, last_key: tl.tensor
) -> tuple:
    """The first unbroken run of queries between `low` and `high` that see all of a tile of keys."""
    inner_low, inner_high = high + 0, high + 0
    for first in tl.range(low, high, _SCANNED, num_stages=1):
        row = first + tl.arange(0, _SCANNED)
        start, end = load_ranges(ranges, row, tokens)
        sees_all = (start <= first_key) & (end >= last_key)
        inner_low = tl.minimum(inner_low, tl.min(tl.where(sees_all, row, high)))
        inner_high = tl.minimum(inner_high, tl.min(tl.where(sees_all | (row < inner_low), high, row)))
    return inner_low, inner_high


@triton.jit
def store_records(
    records: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    lse: tl.tensor,
    inverse_sum: tl.tensor,
    delta: tl.tensor,
    noise: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
) -> None:
    """All that the keys need of a query lies together, so that it comes in one wide load that is pipelined."""
    softmax = tl.join(tl.join(lse, inverse_sum), tl.join(delta, noise.to(tl.float32, bitcast=True)))
    seen = tl.join(start, end).to(tl.float32, bitcast=True)
    tl.store(records + at[:, None] * _WORDS + tl.arange(0, 4), tl.reshape(softmax, at.shape[0], 4), mask=live[:, None])
    seen = tl.reshape(tl.join(seen, seen), at.shape[0], 4)
    tl.store(records + at[:, None] * _WORDS + 4 + tl.arange(0, 4), seen, mask=live[:, None])


@triton.jit
def _four_words(records: tl.tensor, lane: tl.tensor, left: tl.tensor) -> tuple:
    words = tl.load(records + (lane[:, None] * _WORDS + tl.arange(0, 4)), mask=lane[:, None] < left, other=0.0)
    even, odd = tl.split(tl.reshape(words, lane.shape[0], 2, 2))
    first, second = tl.split(even)
    third, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def load_records(records: tl.tensor, first: tl.tensor, lane: tl.tensor, left: tl.tensor) -> tuple:
    """What `store_records` was given."""
    lse, inverse_sum, delta, noise = _four_words(records + first * _WORDS, lane, left)
    start, end, _, _ = _four_words(records + first * _WORDS + 4, lane, left)
    start, end = start.to(tl.int32, bitcast=True), end.to(tl.int32, bitcast=True)
    return lse, inverse_sum, delta, noise.to(tl.int32, bitcast=True), start, end
