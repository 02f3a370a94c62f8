"""The packed attention operators and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator("attention")
def _attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor]:
    """The output, and for each head and query the largest score and one over the sum of exponentials under it."""
    return query.new_empty(query.shape), query.new_empty(2, query.shape[1], query.shape[0], dtype=torch.float32)


@operator("attention")
def _attention_backward(
    grad_out: Tensor,
    out: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    seed: Tensor | None,
    scale: float,
    is_causal: bool,
    p: float,
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


class VarlenAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_bounds: Tensor,
        key_bounds: Tensor,
        seed: Tensor | None,
        scale: float,
        is_causal: bool,
        p: float,
    ) -> Tensor:
        tensors = query, key, value, query_bounds, key_bounds, seed
        ctx.options = scale, is_causal, p
        out, statistics = _attention_forward(*tensors, scale, is_causal, p)
        ctx.save_for_backward(out, statistics, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("varlen_attention")
        grads = _attention_backward(grad_out, *ctx.saved_tensors, *ctx.options)
        return *grads, None, None, None, None, None, None
