"""Multi-head attention with torch's parameters."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_float, check_probability
from torchweld._core.portable import as_method, is_recording
from torchweld._core.precision import autocast_dtype
from torchweld._ops.attention.softmax.api import masked_softmax
from torchweld._ops.attention.varlen.api import varlen_attention
from torchweld._ops.attention.varlen.batched import attend_if_faster
from torchweld._ops.dense.linear.steps import project, project_heads
from torchweld._ops.dense.pointwise.api import dropout_add
from torchweld._ops.norm.layer_norm.api import LayerNorm, normalize
from torchweld._transformer import portable
from torchweld._transformer.masks import additive, check_masks, merge_masks


def check_input(name: str, input: Tensor, dims: int, width: int, weight: Tensor) -> None:
    check_float(name, input)
    if input.dim() != dims or input.shape[-1] != width:
        raise ValueError(f"{name} must have {dims} dimensions and end in {width}, got {tuple(input.shape)}")
    if input.device != weight.device:
        raise ValueError(f"{name} must be on {weight.device} like the layer, got {input.device}")
    if input.dtype != weight.dtype and autocast_dtype(input) is None:
        raise TypeError(f"{name} must be {weight.dtype} like the layer, or autocast must be on, got {input.dtype}")


def _project(module: torch.nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Query, key and value as `[A, B, heads, size]`. Those that are one tensor share one product."""
    weight, bias, heads = module.in_proj_weight, module.in_proj_bias, module.num_heads
    if weight is not None and query is key and key is value:
        return project_heads(query, weight, bias, 3, heads)
    inputs = [(query, 1), (key, 2)] if weight is not None and key is value else [(query, 1), (key, 1), (value, 1)]
    sizes = [parts * module.embed_dim for _, parts in inputs]
    weights = (
        [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight] if weight is None else weight.split(sizes)
    )
    biases = [None] * len(sizes) if bias is None else bias.split(sizes)
    projected: tuple[Tensor, ...] = ()
    for index, (input, parts) in enumerate(inputs):
        projected += project_heads(input, weights[index], biases[index], parts, heads)
    return projected


def context_of(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float, is_causal: bool) -> Tensor:
    if p and (mask is None or mask.dtype == torch.bool):
        context = attend_if_faster(query, key, value, None if mask is None else ~mask, p, is_causal)
        if context is not None:
            return context
    # Given booleans, cuDNN lets a query with every key hidden attend to them all.
    return F.scaled_dot_product_attention(
        query, key, value, None if mask is None else additive(mask, query), p, is_causal
    )


def attend(
    module: torch.nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The heads' outputs side by side, before the output projection, and on request the attention weights."""
    return attend_heads(module, _project(module, query, key, value), attn_mask, padding, is_causal, need_weights)


def attend_heads(
    module: torch.nn.MultiheadAttention,
    heads: Sequence[Tensor],
    attn_mask: Tensor | None,
    padding: Tensor | None,
    is_causal: bool,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`attend`, for a query, key and value that have been projected to `[A, B, heads, size]`."""
    to_heads, from_heads = ((0, 2, 1, 3), (0, 2, 1, 3)) if module.batch_first else ((1, 2, 0, 3), (2, 0, 1, 3))
    query, key, value = (part.permute(to_heads) for part in heads)
    mask = merge_masks(attn_mask, padding, is_causal, query, key.shape[2])
    p, is_causal, weights = module.dropout if module.training else 0.0, is_causal and mask is None, None
    if need_weights:
        # Scaling the query, not the scores, keeps them within the range of fp16.
        weights = masked_softmax(query * module.head_dim**-0.5 @ key.mT, mask, is_causal=is_causal, dropout_p=p)
        context = weights @ value
    else:
        context = context_of(query, key, value, mask, p, is_causal)
    return context.permute(from_heads).flatten(2), weights


def project_self(module: torch.nn.MultiheadAttention, input: Tensor) -> Sequence[Tensor]:
    """Query, key and value of a batch, or of `[tokens, width]`, with `[heads, size]` in the place of the width."""
    if input.dim() == 3:
        return _project(module, input, input, input)
    return [part.squeeze(0) for part in project_self(module, input[None])]


def attend_packed(
    module: torch.nn.MultiheadAttention, heads: Sequence[Tensor], cu_seqlens: Tensor, is_causal: bool
) -> Tensor:
    """`attend_heads` for `[tokens, heads, size]`."""
    query, key, value = heads
    p = module.dropout if module.training else 0.0
    return varlen_attention(query, key, value, cu_seqlens, dropout_p=p, is_causal=is_causal).flatten(1)


def _with_batch(tensors: tuple[Tensor, ...], axis: int) -> list[Tensor]:
    """Adds a batch axis, and keeps tensors that are one tensor so."""
    batched: list[Tensor] = []
    for index, tensor in enumerate(tensors):
        batched.append(batched[-1] if index and tensor is tensors[index - 1] else tensor.unsqueeze(axis))
    return batched


class MultiheadAttention(torch.nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments, results and `state_dict`.

    A query with every key masked attends to nothing. `is_causal` needs no `attn_mask`. Pass `need_weights=False` for
    memory linear in the length. With `add_bias_kv` or `add_zero_attn`, torch's own code runs.

    Args:
        norm_residual: Return `query + dropout(attention(norm(query), key, value))`, with a LayerNorm named `norm`. A
            key or value that is the query is normalized with it.
    """

    _portable = as_method(portable.attention, "_portable")

    def __init__(self, embed_dim: int, num_heads: int, *args: Any, norm_residual: bool = False, **kwargs: Any) -> None:
        if embed_dim <= 0 or num_heads <= 0 or embed_dim % num_heads:
            raise ValueError(f"embed_dim must be a positive multiple of num_heads, got {embed_dim} and {num_heads}")
        super().__init__(embed_dim, num_heads, *args, **kwargs)
        check_probability("dropout", self.dropout)
        self.norm_residual = norm_residual
        if norm_residual:
            if self.bias_k is not None or self.add_zero_attn:
                raise ValueError("norm_residual cannot be combined with add_bias_kv or add_zero_attn")
            self.norm = LayerNorm(embed_dim, device=self.out_proj.weight.device, dtype=self.out_proj.weight.dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if torch.jit.is_scripting() or is_recording():
            masks = attn_mask, key_padding_mask, is_causal
            return self._portable(query, key, value, masks, need_weights, average_attn_weights)
        options = need_weights, attn_mask, average_attn_weights, is_causal
        if self.bias_k is not None or self.add_zero_attn or query.is_nested:
            return torch.nn.MultiheadAttention.forward(self, query, key, value, key_padding_mask, *options)
        batch_axis = 0 if self.batch_first else 1
        if query.dim() == 2:
            query, key, value = _with_batch((query, key, value), batch_axis)
            padding = None if key_padding_mask is None else key_padding_mask[None]
            out, weights = MultiheadAttention.forward(self, query, key, value, padding, *options)
            return out.squeeze(batch_axis), None if weights is None else weights[0]
        projection = self.out_proj
        for name, input, width in (
            ("query", query, self.embed_dim),
            ("key", key, self.kdim),
            ("value", value, self.vdim),
        ):
            check_input(name, input, 3, width, projection.weight)
        if key.shape[:2] != value.shape[:2] or key.shape[batch_axis] != query.shape[batch_axis]:
            shapes = ", ".join(str(tuple(input.shape)) for input in (query, key, value))
            raise ValueError(f"query, key and value must share a batch size, and the last two a length, got {shapes}")
        lengths = query.shape[1 - batch_axis], key.shape[1 - batch_axis]
        check_masks(attn_mask, key_padding_mask, query.shape[batch_axis], self.num_heads, *lengths, query.device)

        norm_residual = getattr(self, "norm_residual", False)  # `accelerate` runs this on torch's own modules too.
        if norm_residual:
            norm, dtype = self.norm, autocast_dtype(query) or query.dtype
            normed, residual = normalize(
                query, None, self.embed_dim, norm.weight, norm.bias, norm.eps, True, dtype, return_sum=True
            )
            query, key, value = normed, normed if key is query else key, normed if value is query else value
        context, weights = attend(self, query, key, value, attn_mask, key_padding_mask, is_causal, need_weights)
        if norm_residual:
            out = dropout_add(
                project(context, projection.weight), residual, self.dropout, self.training, bias=projection.bias
            )
        else:
            out = project(context, projection.weight, projection.bias)
        return out, weights.mean(1) if weights is not None and average_attn_weights else weights
