"""Packed attention as a padded batch on torch's SDPA, for cards that do not run our kernels."""

import torch
from torch import Tensor

from torchweld._core.portable import sequence_of_tokens
from torchweld._ops.attention.varlen import portable


def _padded(packed: Tensor, bounds: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """`[sequences, heads, longest, size]` with zeros for padding, and which of those tokens are real."""
    token = bounds[:-1, None] + torch.arange(longest, device=packed.device)
    real = token < bounds[1:, None]
    rows = packed.index_select(0, token.clamp(0, len(packed) - 1).flatten()).unflatten(0, token.shape)
    return rows.masked_fill(~real[..., None, None], 0.0).transpose(1, 2), real


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, key_bounds: Tensor, p: float, causal: bool, scale: float
) -> Tensor:
    """Reading the longest length syncs. A graph cannot, so it gets the form with a mask over all pairs of tokens."""
    in_graph = torch.compiler.is_compiling() or (query.is_cuda and torch.cuda.is_current_stream_capturing())
    if in_graph or len(bounds) == 1 or len(query) == 0 or len(key) == 0:
        return portable.varlen_attention(query, key, value, bounds, key_bounds, p, causal, scale)
    longest, longest_keys = torch.stack([bounds.diff().max(), key_bounds.diff().max()]).clamp(min=1).tolist()
    queries, keys = _padded(query, bounds, longest)[0], _padded(key, key_bounds, longest_keys)[0]
    values, real = _padded(value, key_bounds, longest_keys)
    visible = real[:, None, None]
    if causal:
        visible = visible.expand(-1, 1, longest, -1).tril()
    out = portable.attend_where(queries, keys, values, visible, p, scale).transpose(1, 2).flatten(0, 1)
    sequence, place = sequence_of_tokens(bounds, query)
    spare = sequence == len(bounds) - 1
    return out.index_select(0, (sequence * longest + place).masked_fill(spare, 0)).masked_fill(spare[:, None, None], 0)
