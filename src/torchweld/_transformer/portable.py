"""The transformer layers for tracers, TorchScript and exporters. Functions of `self` also serve as methods."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import activate, dropped, is_known, recordable
from torchweld._ops.attention.softmax.portable import future
from torchweld._ops.attention.varlen.portable import varlen_attention
from torchweld._ops.norm.layer_norm.portable import layer_norm


@recordable
def _attend(
    inputs: tuple[Tensor, Tensor, Tensor],
    packed: tuple[Tensor | None, Tensor | None],
    separate: tuple[Tensor | None, Tensor | None, Tensor | None],
    output: tuple[Tensor, Tensor | None],
    appended: tuple[Tensor | None, Tensor | None, bool],
    masks: tuple[Tensor | None, Tensor | None, bool],
    heads: int,
    batch_first: bool,
    p: float,
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    """Torch's own attention. `packed` and `output` are a weight and a bias, and `separate` are three weights."""
    (query, key, value), (mask, padding, is_causal) = inputs, masks
    is_causal = bool(is_causal)  # The older ONNX exporter passes a default as a tensor.
    transposes = bool(query.dim() == 3) and batch_first
    if transposes:  # Torch makes one product for inputs that are one tensor.
        query = query.transpose(0, 1)
        key = query if key is inputs[0] else key.transpose(0, 1)
        value = key if value is inputs[1] else value.transpose(0, 1)
    if is_causal and mask is None:
        mask = future(query.size(0), key.size(0), query.device)
    out, weights = F.multi_head_attention_forward(
        query, key, value, query.size(-1), heads, packed[0], packed[1], appended[0], appended[1], appended[2], p,
        output[0], output[1], p > 0, padding, need_weights, mask, packed[0] is None,
        separate[0], separate[1], separate[2], average_attn_weights=average, is_causal=is_causal,
    )  # fmt: skip
    return out.transpose(0, 1) if transposes else out, weights


def attention(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: tuple[Tensor | None, Tensor | None, bool],
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    """`masks` are the attention mask, the key padding mask and `is_causal`."""
    residual, p = query, self.dropout * 1.0 if self.training else 0.0
    if hasattr(self, "norm"):
        query = layer_norm(query, [self.embed_dim], self.norm.weight, self.norm.bias, self.norm.eps)
        key, value = query if key is residual else key, query if value is residual else value
    out, weights = _attend(
        (query, key, value), (self.in_proj_weight, self.in_proj_bias),
        (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight), (self.out_proj.weight, self.out_proj.bias),
        (self.bias_k, self.bias_v, self.add_zero_attn), masks,
        self.num_heads, self.batch_first, p, need_weights, average,
    )  # fmt: skip
    if hasattr(self, "norm"):
        out = residual + dropped(out, p)
    return out, weights


@recordable
def _self_attention(
    input: Tensor,
    packed: tuple[Tensor, Tensor | None],
    output: tuple[Tensor, Tensor | None],
    masks: tuple[Tensor | None, Tensor | None, bool],
    cu_seqlens: Tensor | None,
    heads: int,
    batch_first: bool,
    p: float,
) -> Tensor:
    if input.dim() not in (2, 3):
        raise ValueError("src must have 2 or 3 dimensions")
    if cu_seqlens is not None:
        parts = F.linear(input, packed[0], packed[1]).reshape(input.size(0), 3, heads, -1)
        context = varlen_attention(parts[:, 0], parts[:, 1], parts[:, 2], cu_seqlens, None, p, bool(masks[2]))
        return F.linear(context.flatten(1), output[0], output[1])
    none = (None, None, None)
    return _attend(
        (input, input, input), packed, none, output, (None, None, False), masks, heads, batch_first, p, False, False
    )[0]


def encoder_layer(
    self: Any, src: Tensor, activation: str, masks: tuple[Tensor | None, Tensor | None, bool], cu_seqlens: Tensor | None
) -> Tensor:
    """The forward of any encoder layer with torch's submodules."""
    present: Tensor | None = None
    if is_known(src) and src.is_nested:  # What torch.nn.TransformerEncoder passes at inference.
        present = torch.ones_like(src).to_padded_tensor(0.0)[:, :, 0] != 0
        src, masks = src.to_padded_tensor(0.0), (masks[0], ~present, masks[2])
    sizes = [self.self_attn.embed_dim]

    hidden = layer_norm(src, sizes, self.norm1.weight, self.norm1.bias, self.norm1.eps) if self.norm_first else src
    hidden = _self_attention(
        hidden, (self.self_attn.in_proj_weight, self.self_attn.in_proj_bias),
        (self.self_attn.out_proj.weight, self.self_attn.out_proj.bias), masks, cu_seqlens,
        self.self_attn.num_heads, self.self_attn.batch_first,
        self.self_attn.dropout * 1.0 if self.self_attn.training else 0.0,
    )  # fmt: skip
    out = src + dropped(hidden, self.dropout1.p * 1.0, self.dropout1.training)
    out = out if self.norm_first else layer_norm(out, sizes, self.norm1.weight, self.norm1.bias, self.norm1.eps)

    hidden = layer_norm(out, sizes, self.norm2.weight, self.norm2.bias, self.norm2.eps) if self.norm_first else out
    hidden = activate(F.linear(hidden, self.linear1.weight, self.linear1.bias), activation)
    hidden = dropped(hidden, self.dropout.p * 1.0, self.dropout.training)
    hidden = F.linear(hidden, self.linear2.weight, self.linear2.bias)
    out = out + dropped(hidden, self.dropout2.p * 1.0, self.dropout2.training)
    out = out if self.norm_first else layer_norm(out, sizes, self.norm2.weight, self.norm2.bias, self.norm2.eps)
    return out if present is None else torch._nested_tensor_from_mask(out, present, mask_check=False)
