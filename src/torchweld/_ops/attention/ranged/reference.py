"""Ranged attention in plain torch, a block of queries at a time against the keys that any of them sees."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.attention.softmax.reference import probabilities
from torchweld._ops.attention.varlen.reference import drop_scores, query_noise

_QUERIES = 128


def noise_of_queries(seed: Tensor, tokens: int, heads: int) -> Tensor:
    """`[tokens, heads, 1]`. Heads are counted inside tokens, so that more rows at the end change no mask."""
    return query_noise(seed, tokens, heads)[..., None]


def ranged_attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, seed: Tensor | None, scale: float, p: float, cap: float
) -> Tensor:
    tokens, heads, _ = query.shape
    keys, values = (upcast(tensor).repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
    seen = ranges[:2].clamp(0, tokens)
    parts, noise = [], None if seed is None else noise_of_queries(seed, tokens, heads)
    with torch.autocast(query.device.type, enabled=False):
        for first in range(0, max(tokens, 1), _QUERIES):
            rows = slice(first, first + _QUERIES)
            start, end = seen[:, rows]
            sees = start < end
            low, high = min(start[sees].tolist(), default=0), max(end[sees].tolist(), default=0)
            place = torch.arange(low, high, device=query.device)
            queries = upcast(query[rows]).masked_fill(~sees[:, None, None], 0.0)
            scores = torch.einsum("qhd,khd->qhk", queries, keys[low:high]) * scale
            if cap:
                scores = torch.tanh(scores / cap) * cap
            hidden = (place < start[:, None]) | (place >= end[:, None])
            weights = probabilities(scores.masked_fill(hidden[:, None], -torch.inf))
            if seed is not None and noise is not None:
                weights = drop_scores(weights, seed, noise[rows], place, p)
            out = torch.einsum("qhk,khd->qhd", weights, values[low:high])
            parts.append(out.masked_fill(~sees[:, None, None], 0.0))
    return torch.cat(parts).to(query.dtype)
