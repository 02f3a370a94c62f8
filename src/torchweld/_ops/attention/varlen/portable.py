"""Packed attention on torch's SDPA, for tracers and for cards that do not run our kernels."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import sequence_of_tokens


def attend_where(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor, p: float, scale: float | None = None
) -> Tensor:
    """SDPA on `[batch, heads, tokens, size]` with grouped heads, where a query that sees no key gives zeros."""
    key, value = for_each_head(key, query), for_each_head(value, query)
    blind = ~visible.any(-1, keepdim=True)
    out = F.scaled_dot_product_attention(query, key, value, visible | blind, p, scale=scale)
    return out.masked_fill(blind, 0.0)


def for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.unsqueeze(2).expand(-1, -1, query.size(1) // grouped.size(1), -1, -1).flatten(1, 2)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """All the tokens as one sequence under a mask. No shape depends on the lengths, but the mask is quadratic."""
    sequence, place = sequence_of_tokens(cu_seqlens, query)
    key_sequence, key_place = sequence_of_tokens(cu_seqlens if cu_seqlens_k is None else cu_seqlens_k, key)
    real, real_key = sequence < cu_seqlens.size(0) - 1, key_sequence < cu_seqlens.size(0) - 1
    visible = (sequence.unsqueeze(1) == key_sequence) & real.unsqueeze(1)
    if is_causal:
        visible = visible & (key_place <= place.unsqueeze(1))
    query, key, value = _as_batch(query, real), _as_batch(key, real_key), _as_batch(value, real_key)
    return attend_where(query, key, value, visible, dropout_p, scale)[0].transpose(0, 1).contiguous()


def _as_batch(packed: Tensor, real: Tensor) -> Tensor:
    """Tokens after the last sequence may hold anything, NaN included."""
    return packed.masked_fill(~real.view(-1, 1, 1), 0.0).transpose(0, 1).unsqueeze(0)
