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
    *,
    masks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    seed: Tensor | None = None,
    block: int,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, and for whole blocks of queries what makes probabilities of scores: `2 ** (score - lse)`.

    That would cost fp32 its accuracy where scores are large. There `lse` is the maximum, beside an inverse sum.
    """
    lses = query.new_empty(*query.shape[:2], layout.shape[1] * block, dtype=torch.float32)
    return _ordered_like(query), lses, torch.empty_like(lses) if query.dtype == torch.float32 else None


@operator()
def block_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    lses: Tensor,
    inverse_sums: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Tensor,
    *,
    masks: Tensor | None = None,
    key_lengths: Tensor | None = None,
    seed: Tensor | None = None,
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
        ctx.options = block, scale, is_causal, p = options
        out, lses, inverse_sums = block_attention_forward(
            query, key, value, layout, masks=masks, key_lengths=key_lengths, seed=seed,
            block=block, scale=scale, is_causal=is_causal, p=p,
        )  # fmt: skip
        ctx.save_for_backward(out, lses, inverse_sums, query, key, value, layout, masks, key_lengths, seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("block_sparse_attention")
        out, lses, inverse_sums, query, key, value, layout, masks, key_lengths, seed = ctx.saved_tensors
        block, scale, is_causal, p = ctx.options
        grads = block_attention_backward(
            grad_out, out, lses, inverse_sums, query, key, value, layout,
            masks=masks, key_lengths=key_lengths, seed=seed,
            block=block, scale=scale, is_causal=is_causal, p=p,
        )  # fmt: skip
        return *grads, None, None, None, None, None
