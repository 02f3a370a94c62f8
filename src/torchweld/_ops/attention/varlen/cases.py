"""Cases of packed attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.random import draw_seed
from torchweld._ops.attention.varlen import api
from torchweld._ops.attention.varlen.reference import drop_scores, query_noise

# Tokens, sequences, heads, key heads and head size. The last head is cut into slabs.
_SHAPES = [(40, 3, 2, 2, 16), (150, 2, 4, 2, 24), (20, 2, 1, 1, 272)]


def packed_inputs(make: Maker, tokens: int, sequences: int, heads: int, key_heads: int, size: int) -> Inputs:
    cuts = make.integers(tokens + 1, sequences - 1).sort().values
    bounds = F.pad(F.pad(cuts, (1, 0)), (0, 1), value=tokens).int()
    key, value = make(tokens, key_heads, size), make(tokens, key_heads, size)
    return {"query": make(tokens, heads, size), "key": key, "value": value, "cu_seqlens": bounds}


def packed_case(name: str, is_causal: bool, p: float) -> Case:
    def ours(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        return api.varlen_attention(query, key, value, cu_seqlens, dropout_p=p, is_causal=is_causal)

    def plain(drop: Drop, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Every query against every key, with those of other sequences masked."""
        tokens, heads, size = query.shape
        token = torch.arange(tokens, device=query.device)
        sequence = torch.bucketize(token, cu_seqlens.long(), right=True) - 1
        hidden = sequence[:, None] != sequence
        if is_causal:
            hidden |= token[:, None] < token
        key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
        scores = torch.einsum("qhd,khd->qhk", query, key) * size**-0.5
        weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        if p:
            seed = draw_seed(query.device)
            by_query = query_noise(seed, heads, tokens).t()[..., None]
            weights = drop_scores(weights, seed, by_query, token - cu_seqlens[sequence], p)
        return torch.einsum("qhk,khd->qhd", weights, value)

    return Case(name, packed_inputs, ours, plain, _SHAPES, many_rows=3000, huge=(1000, 3, 4, 2, 24))


CASES = [
    packed_case("varlen_attention", is_causal=False, p=0.0),
    packed_case("varlen_attention-causal-dropout", is_causal=True, p=0.2),
]
