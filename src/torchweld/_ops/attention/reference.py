"""Packed attention in plain torch, one sequence at a time."""

import itertools

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import drop
from torchweld._ops.softmax.reference import probabilities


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
    parts = []
    with torch.autocast(query.device.type, enabled=False):
        for (start, end), (key_start, key_end) in [*zip(*spans, strict=True), padding]:
            scores = torch.einsum("qhd,khd->qhk", upcast(query[start:end]), keys[key_start:key_end]) * scale
            if is_causal:
                future = torch.ones_like(scores[:, 0], dtype=torch.bool).triu(1)
                scores = scores.masked_fill(future[:, None], -torch.inf)
            weights = probabilities(scores)
            if seed is not None and weights.numel():
                weights = drop(weights, seed, p, key_end - key_start, start * heads, len(key))
            parts.append(torch.einsum("qhk,khd->qhd", weights, values[key_start:key_end]))
    return torch.cat(parts).to(query.dtype)
