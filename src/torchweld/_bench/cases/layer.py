"""The transformer layer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import nn
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker

# Batch, length, width and heads.
_SHAPES = [(3, 16, 64, 4), (2, 7, 30, 3)]


def parameter_inputs(make: Maker, module: torch.nn.Module) -> Inputs:
    """Random values for the parameters of a module, by name."""
    inputs = {}
    for name, param in module.named_parameters():
        gain = param.dim() == 1 and name.endswith("weight")
        inputs[name] = make(*param.shape, mean=float(gain), std=0.1 if param.dim() == 1 else param.shape[-1] ** -0.5)
    return inputs


def _case(name: str, padded: bool = False, is_causal: bool = False, **options: Any) -> Case:
    options = {"activation": "gelu", "attention_dropout": 0.0, "activation_dropout": 0.0, **options}

    def inputs(make: Maker, batch: int, length: int, width: int, heads: int) -> Inputs:
        layer = nn.TransformerLayer(width, heads, 4 * width, batch_first=True, device="meta", **options)
        padding = None
        if padded:
            padding = torch.arange(length, device=make.device) > make.integers(length, batch, 1)
        return {"src": make(batch, length, width), "padding": padding, "layer": layer, **parameter_inputs(make, layer)}

    def ours(src: Tensor, padding: Tensor | None, layer: nn.TransformerLayer, **params: Tensor) -> Tensor:
        return torch.func.functional_call(layer, params, (src, None, padding, is_causal))

    def plain(drop: Drop, src: Tensor, padding: Tensor | None, layer: nn.TransformerLayer, **params: Tensor) -> Tensor:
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


CASES = [
    _case("layer-pre-norm-causal", is_causal=True, norm_first=True, activation="gelu_tanh"),
    _case("layer-post-norm-padded", padded=True),
    _case("layer-recomputed", norm_first=True, activation_dropout=0.1, recompute_norm=True, recompute_activation=True),
]
BENCHMARKS = [
    op_benchmark(
        f"layer-{length}", f"BERT-large layer, pre-norm, dropout 0.1, {batch} x {length}, fp16",
        _case("layer", norm_first=True, attention_dropout=0.1), (batch, length, 1024, 16), {}, torch.float16,
        checked=_case("layer", norm_first=True), flops=batch * length * (72 * 1024**2 + 12 * length * 1024),
    )
    for batch, length in [(64, 128), (16, 512)]
]  # fmt: skip
