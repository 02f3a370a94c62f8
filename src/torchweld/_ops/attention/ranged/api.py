"""Ranged attention: checks and function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.backend import use_dot_kernels, use_kernels
from torchweld._core.checks import check_float, check_placed, check_probability
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._core.random import draw_seed
from torchweld._ops.attention.ranged import portable, reference
from torchweld._ops.attention.ranged.autograd import RangedAttention
from torchweld._ops.attention.varlen.heads import checked_heads, positive_scale


def _widened(heads: Tensor, size: int) -> Tensor:
    return heads if heads.shape[2] == size else F.pad(heads, (0, size - heads.shape[2]))


@recorded_as(portable.ranged_attention)
def ranged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    *,
    scale: float,
    dropout_p: float = 0.0,
    softcap: float = 0.0,
) -> Tensor:
    """Attention in which each query sees one run of keys: causal or not, within a window, in any packed documents.

    The launch depends on the number of tokens alone, so a CUDA graph can replay it with other ranges.

    Args:
        query: `[tokens, heads, size]`.
        key: `[tokens, key heads, size]`. The key heads divide the heads, and each serves adjacent ones.
        value: `[tokens, key heads, value size]`. A size other than the key's costs a copy.
        ranges: int32 `[4, tokens]`. Rows 0 and 1 are the start and end of the keys that each query sees. Rows 2 and 3
            are, for each key, the start and end of a run that holds every query which sees it, and may hold more.
            A query that sees no key gives zeros. Ranges are cut to the tokens that there are.
        scale: Multiplies the scores.
        dropout_p: Dropout on the probabilities.
        softcap: Unless it is 0, the scaled scores become `softcap * tanh(scores / softcap)`.

    Returns:
        `[tokens, heads, value size]`, contiguous.
    """
    check_float("key", key)
    check_float("value", value)
    if key.dim() == value.dim() == query.dim() == 3 and query.shape[2] == key.shape[2] != value.shape[2]:
        query, key, padded = (_widened(part, max(key.shape[2], value.shape[2])) for part in (query, key, value))
        out = ranged_attention(query, key, padded, ranges, scale=scale, dropout_p=dropout_p, softcap=softcap)
        return out[..., : value.shape[2]].contiguous()
    query, key, value = checked_heads(query, key, value, False)
    check_placed("key", key, (query.shape[0], *key.shape[1:]), query.device)
    if not isinstance(ranges, Tensor) or ranges.dtype != torch.int32:
        raise TypeError(f"ranges must be an int32 tensor, got {getattr(ranges, 'dtype', type(ranges).__name__)}")
    check_placed("ranges", ranges, (4, query.shape[0]), query.device)
    check_probability("dropout_p", dropout_p)
    if not 0 <= softcap < torch.inf:
        raise ValueError(f"softcap must be finite, and 0 or more, got {softcap}")
    query, scale = positive_scale(query, scale)
    has_kernels = use_kernels(query)
    if has_kernels and not use_dot_kernels(query, "attention"):
        return portable.ranged_attention(query, key, value, ranges, scale, dropout_p, softcap)
    seed = draw_seed(query.device) if dropout_p > 0 else None
    run: Any = RangedAttention.apply if has_kernels else reference.ranged_attention
    return run(*distinct(query, key, value), ranges, seed, scale, dropout_p * 1.0, softcap * 1.0)
