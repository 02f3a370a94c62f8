"""The block-sparse attention operators and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.attention.varlen.heads import allocate_heads


def _ordered_like(tensor: Tensor) -> Tensor:
    """Heads that were split from `[batch, tokens, features]` then merge again with no copy."""
    return allocate_heads(tensor, False) if tensor.stride(1) < tensor.stride(2) else tensor.new_empty(tensor.shape)


@operator()
def block_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    masks: Tensor | None,
    key_lengths: Tensor | None,
    seed: Tensor | None,
    block: int,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and for whole blocks of queries the terms of their weights, `2 ** (score - shift) * share`.

    For 16-bit data the share is folded into the shift. That would cost fp32 its accuracy where scores are large.
    """
    shifts = query.new_empty(*query.shape[:2], layout.shape[1] * block, dtype=torch.float32)
    return _ordered_like(query), shifts, torch.empty_like(shifts) if query.dtype == torch.float32 else None


@operator()
def block_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    shifts: Tensor,
    shares: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    masks: Tensor | None,
    key_lengths: Tensor | None,
    seed: Tensor | None,
    block: int,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return _ordered_like(query), _ordered_like(key), _ordered_like(value)


class BlockAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Tensor,
        masks: Tensor | None,
        key_lengths: Tensor | None,
        seed: Tensor | None,
        options: tuple[int, float, bool, float],
    ) -> Tensor:
        tensors, ctx.options = (query, key, value, layout, masks, key_lengths, seed), options
        out, shifts, shares = block_attention_forward(*tensors, *options)
        ctx.save_for_backward(out, shifts, shares, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block_sparse_attention")
        return *block_attention_backward(grad_out, *ctx.saved_tensors, *ctx.options), None, None, None, None, None
