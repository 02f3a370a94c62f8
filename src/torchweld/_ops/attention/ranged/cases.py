"""Cases of ranged attention."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.random import draw_seed
from torchweld._ops.attention.ranged import api
from torchweld._ops.attention.ranged.reference import noise_of_queries
from torchweld._ops.attention.varlen.reference import drop_scores

# Tokens, documents, heads, key heads and head size. The last head is cut into slabs.
_SHAPES = [(40, 3, 2, 2, 16), (150, 2, 4, 2, 24), (20, 2, 1, 1, 272)]


def document_ranges(ends: Tensor, tokens: int, is_causal: bool, window: int | None = None) -> Tensor:
    """For documents that end at these tokens. Rows after the last are filler. A window counts the query's own key."""
    token, reach = torch.arange(tokens, device=ends.device), tokens if window is None else window
    bounds = torch.cat([ends.new_zeros(1), ends])
    document = torch.bucketize(token, ends, right=True).clamp(max=len(ends) - 1)
    start, end = bounds[document].maximum(token - reach + 1), bounds[document + 1].minimum(token + reach)
    ranges = torch.stack([start, token + 1, token, end] if is_causal else [start, end, start, end])
    return (ranges * (token < ends[-1])).int()


def ranged_case(name: str, is_causal: bool, p: float = 0.0, window: int | None = None, softcap: float = 0.0) -> Case:
    def inputs(make: Maker, tokens: int, documents: int, heads: int, key_heads: int, size: int) -> Inputs:
        real = tokens - tokens // 10
        ends = torch.nn.functional.pad(make.integers(real + 1, documents - 1).sort().values, (0, 1), value=real)
        key, value = make(tokens, key_heads, size), make(tokens, key_heads, size)
        ranges = document_ranges(ends, tokens, is_causal, window)
        return {"query": make(tokens, heads, size), "key": key, "value": value, "ranges": ranges}

    def ours(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor) -> Tensor:
        scale = query.shape[-1] ** -0.5
        return api.ranged_attention(query, key, value, ranges, scale=scale, dropout_p=p, softcap=softcap)

    def plain(drop: Drop, query: Tensor, key: Tensor, value: Tensor, ranges: Tensor) -> Tensor:
        """Every query against every key, with those outside its range masked."""
        tokens, heads, size = query.shape
        token = torch.arange(tokens, device=query.device)
        hidden = ((token < ranges[0, :, None]) | (token >= ranges[1, :, None]))[:, None]
        blind = hidden.all(-1, keepdim=True)
        key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
        scores = torch.einsum("qhd,khd->qhk", query, key) * size**-0.5
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        weights = scores.masked_fill(hidden, -torch.inf).masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)
        if p:
            seed = draw_seed(query.device)
            weights = drop_scores(weights, seed, noise_of_queries(seed, tokens, heads), token, p)
        return torch.einsum("qhk,khd->qhd", weights, value)

    shapes = _SHAPES if window is None else [(2 * window, 2, 4, 2, 16)]
    return Case(name, inputs, ours, plain, shapes, many_rows=3000, huge=(1000, 3, 4, 2, 24))


CASES = [
    ranged_case("ranged_attention-dropout", is_causal=False, p=0.2),
    ranged_case("ranged_attention-causal-window-softcap", is_causal=True, window=40, softcap=5.0),
]
