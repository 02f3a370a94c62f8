"""The operators of ranged attention and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator()
def ranged_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, seed: Tensor | None, scale: float, p: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The output, and for each head and query what turns its scores into probabilities."""
    shape = 2 if query.dtype == torch.float32 else 1, query.shape[1], query.shape[0]
    return query.new_empty(size=query.shape), query.new_empty(size=shape, dtype=torch.float32)


@operator()
def ranged_attention_backward(
    grad_out: Tensor,
    out: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    *,
    seed: Tensor | None,
    scale: float,
    p: float,
    cap: float,
    together: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`together` puts the three gradients side by side in the first, as one product of their projections takes them."""
    if together:
        return query.new_empty(size=(query.shape[0], 3, *query.shape[1:])), None, None
    return query.new_empty(size=query.shape), key.new_empty(size=key.shape), value.new_empty(size=value.shape)


class RangedAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        ranges: Tensor,
        seed: Tensor | None,
        scale: float,
        p: float,
        cap: float,
    ) -> Tensor:
        ctx.options, ctx.together = (scale, p, cap), not torch.compiler.is_compiling() and query.shape == key.shape
        out, statistics = ranged_attention_forward(query, key, value, ranges, seed, scale, p, cap)
        ctx.save_for_backward(out, statistics, query, key, value, ranges, seed)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("attention")
        *tensors, seed = ctx.saved_tensors
        scale, p, cap = ctx.options
        grads = ranged_attention_backward(
            grad_out, *tensors, seed=seed, scale=scale, p=p, cap=cap, together=ctx.together
        )
        return *(grads[0].unbind(1) if ctx.together else grads), None, None, None, None, None
