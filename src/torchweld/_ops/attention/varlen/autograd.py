"""The attention operators and their Function.

With bounds, tensors are packed `[tokens, heads, size]`. Without, they are `[batch, heads, tokens, size]`.
"""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.attention.varlen.heads import allocate_heads


@operator()
def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_bounds: Tensor | None = None,
    key_bounds: Tensor | None = None,
    visible: Tensor | None = None,
    seed: Tensor | None = None,
    tokens_first: bool,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor]:
    """The output, and for each head and query what turns its scores into probabilities."""
    queries = query.shape[0] * (query.shape[2] if query.dim() == 4 else 1)
    shape = 2 if query.dtype == torch.float32 else 1, query.shape[1], queries
    return allocate_heads(query, tokens_first), query.new_empty(size=shape, dtype=torch.float32)


@operator()
def attention_backward(
    grad_out: Tensor,
    out: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    query_bounds: Tensor | None = None,
    key_bounds: Tensor | None = None,
    visible: Tensor | None = None,
    seed: Tensor | None = None,
    tokens_first: bool,
    scale: float,
    is_causal: bool,
    p: float,
    together: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`together` puts the three gradients side by side in the first, as one product of their projections takes them."""
    if together:
        return allocate_heads(query, tokens_first, 3), None, None
    return allocate_heads(query, tokens_first), allocate_heads(key, tokens_first), allocate_heads(value, tokens_first)


class Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_bounds: Tensor | None,
        key_bounds: Tensor | None,
        visible: Tensor | None,
        seed: Tensor | None,
        tokens_first: bool,
        scale: float,
        is_causal: bool,
        p: float,
    ) -> Tensor:
        ctx.options = tokens_first, scale, is_causal, p
        ctx.together = query_bounds is None and not torch.compiler.is_compiling() and query.shape == key.shape
        out, statistics = attention_forward(
            query, key, value, query_bounds=query_bounds, key_bounds=key_bounds, visible=visible, seed=seed,
            tokens_first=tokens_first, scale=scale, is_causal=is_causal, p=p,
        )  # fmt: skip
        ctx.save_for_backward(out, statistics, query, key, value, query_bounds, key_bounds, visible, seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("attention")
        out, statistics, query, key, value, query_bounds, key_bounds, visible, seed = ctx.saved_tensors
        tokens_first, scale, is_causal, p = ctx.options
        grads = attention_backward(
            grad_out, out, statistics, query, key, value,
            query_bounds=query_bounds, key_bounds=key_bounds, visible=visible, seed=seed,
            tokens_first=tokens_first, scale=scale, is_causal=is_causal, p=p, together=ctx.together,
        )  # fmt: skip
        return *(grads[0].unbind() if ctx.together else grads), None, None, None, None, None, None, None, None
