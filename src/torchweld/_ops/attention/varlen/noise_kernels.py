"""The random numbers of attention's dropout, as `reference.drop_scores` defines them."""

import triton
import triton.language as tl

from torchweld._core.random import PHILOX_ROUNDS
from torchweld._ops.attention.varlen.reference import MULTIPLIERS, PERIOD

_ROUNDS, _PERIOD = tl.constexpr(PHILOX_ROUNDS), tl.constexpr(PERIOD)
_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def _scramble(values: tl.tensor) -> tl.tensor:
    values = values.to(tl.uint32) * _FIRST
    values = (values ^ (values >> 16)) * _SECOND
    return (values ^ (values >> 15) | 1).to(tl.int32)


@triton.jit
def query_noise(seed: tl.tensor, counter: tl.tensor) -> tl.tensor:
    low = counter.to(tl.uint32)
    return tl.philox(tl.load(seed), low, (counter >> 32).to(tl.uint32), low * 0, low * 0, _ROUNDS)[0].to(tl.int32)


@triton.jit
def key_noise(seed_word: tl.tensor, key: tl.tensor) -> tl.tensor:
    return _scramble(seed_word + key % _PERIOD) * _scramble(seed_word + _PERIOD + key // _PERIOD)


@triton.jit
def tile_noise(seed_word: tl.tensor, by_query: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """A tile is one or two periods wide. The keys' first factors are the same in every tile, and stay in registers."""
    tl.static_assert(KEYS == _PERIOD or KEYS == 2 * _PERIOD)
    lane, period = tl.arange(0, KEYS)[None, :], seed_word + _PERIOD + first_key // _PERIOD
    factors = (by_query * _scramble(period))[:, None]
    if KEYS > _PERIOD:
        factors = tl.where(lane < _PERIOD, factors, (by_query * _scramble(period + 1))[:, None])
    return factors * _scramble(seed_word + lane % _PERIOD)
