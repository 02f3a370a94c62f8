"""Attention and rotary embedding. Their results keep their inputs' order in memory, which need not be torch's."""

import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._accelerate.steps.elementwise import widened
from torchweld._accelerate.steps.marks import token_wise
from torchweld._core.backend import use_kernels
from torchweld._core.precision import cast
from torchweld._ops.attention.rotary import reference
from torchweld._ops.attention.rotary.autograd import Rotary
from torchweld._ops.attention.rotary.reference import Pairing
from torchweld._ops.attention.softmax.api import masked_softmax
from torchweld._ops.attention.varlen.batched import attend_if_faster, wins_without_dropout
from torchweld._transformer.attention import attend, attend_heads


@token_wise("input", "cos", "sin")
def rotary(input: Tensor, cos: Tensor, sin: Tensor, pairing: Any, out_dtype: torch.dtype) -> Tensor:
    pairing = Pairing(*pairing)
    if use_kernels(input):
        return Rotary.apply(input, cos, sin, pairing, out_dtype)
    return reference.rotate_pairs(input, cos, sin, pairing).to(out_dtype)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Torch's SDPA, or ours where that is faster."""
    query, key, value = cast(query, dtype), cast(key, dtype), cast(value, dtype)
    out = None
    if p or wins_without_dropout(query, key, mask, is_causal):
        out = attend_if_faster(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if out is None:
        out = F.scaled_dot_product_attention(query, key, value, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out


def softmax(
    input: Tensor, out_dtype: torch.dtype, mask: Tensor | None = None, scale: float = 1.0, p: float = 0.0
) -> Tensor:
    return cast(masked_softmax(widened(input, out_dtype), mask, scale, dropout_p=p).contiguous(), out_dtype)


def multi_head_context(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weights: tuple[Tensor | None, ...] | None,
    bias: Tensor | None,
    heads: int,
    p: float,
    batch_first: bool,
    mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    need_weights: bool,
    average_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """`torch.nn.MultiheadAttention` up to its output layer.

    `weights` are the joined one, then the separate three. With none, the inputs have been projected already.
    """
    width, is_projected, weights = query.shape[-1], weights is None, weights or (None,) * 4
    layer: Any = types.SimpleNamespace(
        in_proj_weight=weights[0], q_proj_weight=weights[1], k_proj_weight=weights[2], v_proj_weight=weights[3],
        in_proj_bias=bias, embed_dim=width, num_heads=heads, head_dim=width // heads, batch_first=batch_first,
        dropout=p, training=True,
    )  # fmt: skip
    if is_projected:
        parts = [part.unflatten(-1, (heads, -1)) for part in (query, key, value)]
        context, probabilities = attend_heads(layer, parts, mask, padding, is_causal, need_weights)
    else:
        context, probabilities = attend(layer, query, key, value, mask, padding, is_causal, need_weights)
    return context, probabilities.mean(1) if probabilities is not None and average_weights else probabilities
