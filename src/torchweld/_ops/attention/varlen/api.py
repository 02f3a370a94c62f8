"""Packed attention: checks and function."""

from torch import Tensor

from torchweld._core.backend import use_dot_kernels, use_kernels
from torchweld._core.checks import check_boundaries, check_placed, check_probability
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._core.random import draw_seed
from torchweld._ops.attention.varlen import padded, portable, reference
from torchweld._ops.attention.varlen.autograd import Attention
from torchweld._ops.attention.varlen.heads import checked_heads, positive_scale


@recorded_as(portable.varlen_attention)
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention within each of several sequences that are packed end to end, in memory linear in their length.

    Tokens after the last sequence, and those of a sequence with no keys, give zeros.

    Args:
        query: `[tokens, heads, size]`.
        key: `[key tokens, key heads, size]`. The key heads divide the heads, and each serves adjacent ones.
        value: Of the key's shape.
        cu_seqlens: Where each sequence begins, and where the last ends: `[0, 3, 8]` for lengths 3 and 5.
        cu_seqlens_k: The same for the keys, if they differ.
        dropout_p: Dropout on the probabilities. As in torch's attention, it applies whenever it is above 0.
        is_causal: Query `i` of a sequence sees its keys 0 to `i`.
        scale: Multiplies the scores; `size ** -0.5` by default.

    Returns:
        `[tokens, heads, size]`.
    """
    query, key, value = checked_heads(query, key, value, False)
    check_probability("dropout_p", dropout_p)
    check_boundaries("cu_seqlens", cu_seqlens, query)
    key_bounds = cu_seqlens if cu_seqlens_k is None else cu_seqlens_k
    check_boundaries("cu_seqlens_k", key_bounds, key)
    check_placed("cu_seqlens_k", key_bounds, cu_seqlens.shape, query.device)
    seed = draw_seed(query.device) if dropout_p > 0 else None
    query, scale = positive_scale(query, scale)
    if not use_kernels(query):
        return reference.varlen_attention(query, key, value, cu_seqlens, key_bounds, seed, scale, is_causal, dropout_p)
    if not use_dot_kernels(query, "attention"):
        return padded.varlen_attention(query, key, value, cu_seqlens, key_bounds, dropout_p, is_causal, scale)
    tensors = distinct(query, key, value, cu_seqlens, key_bounds)
    return Attention.apply(*tensors, None, seed, False, scale, is_causal, dropout_p)
