"""Ranged attention under a mask over all pairs of tokens, for tracers and for cards that do not run our kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._ops.attention.varlen.portable import attend_where, for_each_head


def ranged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    dropout_p: float = 0.0,
    softcap: float = 0.0,
) -> Tensor:
    """It never syncs, but its memory grows with the square of the tokens."""
    place = torch.arange(query.size(0), device=query.device)
    visible = (ranges[0].unsqueeze(1) <= place) & (place < ranges[1].unsqueeze(1))
    sees, seen = visible.any(1), visible.any(0)
    query, key, value = _as_batch(query, sees), _as_batch(key, seen), _as_batch(value, seen)
    if softcap == 0:
        out = attend_where(query, key, value, visible, dropout_p, scale)
    else:  # SDPA has no cap.
        key, value, blind = for_each_head(key, query), for_each_head(value, query), ~sees.unsqueeze(1)
        scores = torch.tanh((query @ key.mT).float() * (scale / softcap)) * softcap
        weights = F.dropout(scores.masked_fill(~(visible | blind), -torch.inf).softmax(-1), dropout_p)
        out = (weights.to(value.dtype) @ value).masked_fill(blind, 0.0)
    return out[0].transpose(0, 1).contiguous()


def _as_batch(packed: Tensor, used: Tensor) -> Tensor:
    """Rows that take no part may hold anything, NaN included."""
    return packed.masked_fill(~used.view(-1, 1, 1), 0.0).transpose(0, 1).unsqueeze(0)
