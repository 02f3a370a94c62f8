"""Cases of the transformer layer and of multi-head attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._transformer.attention import MultiheadAttention
from torchweld._transformer.layer import TransformerLayer

# Batch, length, width and heads.
_SHAPES = [(3, 16, 64, 4), (2, 7, 30, 3)]


def layer_case(name: str, padded: bool = False, is_causal: bool = False, **options: Any) -> Case:
    options = {"activation": "gelu", "attention_dropout": 0.0, "activation_dropout": 0.0, **options}

    def inputs(make: Maker, batch: int, length: int, width: int, heads: int) -> Inputs:
        layer = TransformerLayer(width, heads, 4 * width, batch_first=True, device="meta", **options)
        padding = None
        if padded:
            padding = torch.arange(length, device=make.device) > make.integers(length, batch, 1)
        return {"src": make(batch, length, width), "padding": padding, "layer": layer, **make.parameters(layer)}

    def ours(src: Tensor, padding: Tensor | None, layer: TransformerLayer, **params: Tensor) -> Tensor:
        return torch.func.functional_call(layer, params, (src, None, padding, is_causal))

    def plain(drop: Drop, src: Tensor, padding: Tensor | None, layer: TransformerLayer, **params: Tensor) -> Tensor:
        width, heads = src.shape[-1], layer.self_attn.num_heads

        def linear(x: Tensor, prefix: str) -> Tensor:
            return F.linear(x, params[f"{prefix}weight"], params[f"{prefix}bias"])

        def norm(x: Tensor, prefix: str) -> Tensor:
            return F.layer_norm(x, (width,), params[f"{prefix}weight"], params[f"{prefix}bias"])

        def attend(x: Tensor) -> Tensor:
            parts = linear(x, "self_attn.in_proj_").unflatten(-1, (3, heads, width // heads)).unbind(2)
            query, key, value = (part.transpose(1, 2) for part in parts)
            mask = None if padding is None else ~padding[:, None, None]
            context = F.scaled_dot_product_attention(query, key, value, mask, layer.self_attn.dropout, is_causal)
            return drop(linear(context.transpose(1, 2).flatten(2), "self_attn.out_proj."), 0.1, width)

        def feed_forward(x: Tensor) -> Tensor:
            hidden = drop(layer.activation(linear(x, "linear1.")), layer.dropout.p, 4 * width)
            return drop(linear(hidden, "linear2."), 0.1, width)

        if layer.norm_first:
            hidden = src + attend(norm(src, "norm1."))
            return hidden + feed_forward(norm(hidden, "norm2."))
        hidden = norm(src + attend(src), "norm1.")
        return norm(hidden + feed_forward(hidden), "norm2.")

    return Case(name, inputs, ours, plain, _SHAPES, many_rows=4400)


def _encoder_decoder_inputs(make: Maker, batch: int, queries: int, keys: int, width: int, heads: int) -> Inputs:
    module = MultiheadAttention(width, heads, batch_first=True, device="meta", norm_residual=True)
    padding = torch.arange(keys, device=make.device) > make.integers(keys, batch, 1)
    tensors = {"query": make(batch, queries, width), "memory": make(batch, keys, width), "padding": padding}
    return {
        **tensors,
        "module": module,
        **{f".{name}": value for name, value in make.parameters(module).items()},
    }


def _encoder_decoder(query: Tensor, memory: Tensor, padding: Tensor, module: torch.nn.Module, **params: Tensor) -> Any:
    named = {name[1:]: value for name, value in params.items()}
    return torch.func.functional_call(module, named, (query, memory, memory, padding))


def _plain_encoder_decoder(
    drop: Drop, query: Tensor, memory: Tensor, padding: Tensor, module: MultiheadAttention, **params: Tensor
) -> tuple[Tensor, Tensor]:
    width, heads = module.embed_dim, module.num_heads
    inputs = F.layer_norm(query, (width,), params[".norm.weight"], params[".norm.bias"]), memory, memory
    projections = map(F.linear, inputs, params[".in_proj_weight"].chunk(3), params[".in_proj_bias"].chunk(3))
    q, k, v = (part.unflatten(2, (heads, width // heads)).transpose(1, 2) for part in projections)
    weights = (q * module.head_dim**-0.5 @ k.mT).masked_fill(padding[:, None, None], -torch.inf).softmax(-1).to(v.dtype)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), params[".out_proj.weight"], params[".out_proj.bias"])
    return query + out, weights.mean(1)


CASES = [
    layer_case("layer-pre-norm-causal", is_causal=True, norm_first=True, activation="gelu_tanh"),
    layer_case("layer-post-norm-padded", padded=True),
    layer_case(
        "layer-recomputed", norm_first=True, activation_dropout=0.1, recompute_norm=True, recompute_activation=True
    ),
    Case(
        "multihead-encoder-decoder",
        _encoder_decoder_inputs,
        _encoder_decoder,
        _plain_encoder_decoder,
        [(3, 6, 9, 32, 2), (2, 5, 3, 15, 3)],
    ),
]
