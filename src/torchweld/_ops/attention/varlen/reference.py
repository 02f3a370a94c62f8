"""Packed attention in plain torch, one sequence at a time, and the random numbers of attention's dropout."""

import itertools

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import WORD, dropout_levels, random_bits
from torchweld._ops.attention.softmax.reference import probabilities

PERIOD = 32
MULTIPLIERS = 0x21F0AAAD, 0x735A2D97


def noise_levels(p: float) -> tuple[int, float]:
    """The int32 below which a score is dropped, and the factor on those that are kept."""
    threshold, factor = dropout_levels(p)
    return min((threshold << 16) - 2**31, 2**31 - 1), factor


def _scramble(values: Tensor) -> Tensor:
    values = (values & WORD) * MULTIPLIERS[0] & WORD
    values = (values ^ (values >> 16)) * MULTIPLIERS[1] & WORD
    return (values ^ (values >> 15) | 1).int()


def query_noise(seed: Tensor, heads: int, queries: int) -> Tensor:
    """`[heads, queries]` random int32, counting the queries through all sequences."""
    low, high = random_bits(seed, heads * queries, 2).unbind(1)
    return (low | high << 16).int().view(heads, queries)


def drop_scores(weights: Tensor, seed: Tensor, by_query: Tensor, key: Tensor, p: float) -> Tensor:
    """`key` counts from the start of a sequence.

    A score's random number is its query's times its key's, modulo 2^32: one instruction, in any layout of a tile. The
    key's is odd, so each score's is uniform, and those of different queries are independent.
    """
    threshold, factor = noise_levels(p)
    by_key = _scramble(seed + key % PERIOD) * _scramble(seed + PERIOD + key // PERIOD)
    return torch.where(by_query * by_key >= threshold, weights * factor, 0.0)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    p: float,
) -> Tensor:
    heads = query.shape[1]
    keys, values = (upcast(tensor).repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
    spans = [itertools.pairwise(bounds.tolist()) for bounds in (query_bounds, key_bounds)]
    # Tokens after the last sequence form one more, with no keys.
    padding = (int(query_bounds[-1]), len(query)), (0, 0)
    parts, noise = [], None if seed is None else query_noise(seed, heads, len(query)).t()[..., None]
    with torch.autocast(query.device.type, enabled=False):
        for (start, end), (key_start, key_end) in [*zip(*spans, strict=True), padding]:
            scores = torch.einsum("qhd,khd->qhk", upcast(query[start:end]), keys[key_start:key_end]) * scale
            if is_causal:
                future = torch.ones_like(scores[:, 0], dtype=torch.bool).triu(1)
                scores = scores.masked_fill(future[:, None], -torch.inf)
            weights = probabilities(scores)
            if seed is not None and noise is not None:
                place = torch.arange(key_end - key_start, device=key.device)
                weights = drop_scores(weights, seed, noise[start:end], place, p)
            parts.append(torch.einsum("qhk,khd->qhd", weights, values[key_start:key_end]))
    return torch.cat(parts).to(query.dtype)
