"""The encoder layer with its products in FP8."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._ops.dense.fp8.api import Last
from torchweld._ops.dense.fp8.autograd import ActivationForm
from torchweld._ops.dense.fp8.modules import fp8_linear, layer_norm_of, takes_fp8
from torchweld._ops.dense.linear.steps import project
from torchweld._ops.dense.pointwise.api import dropout_add


def gains_by_fp8(layer: torch.nn.TransformerEncoderLayer, src: Tensor) -> bool:
    weights = layer.self_attn.in_proj_weight, layer.linear1.weight, layer.linear2.weight
    return all(takes_fp8(src, weight) for weight in weights)


def run_fp8_layer(
    layer: torch.nn.TransformerEncoderLayer,
    activation: str,
    src: Tensor,
    rates: Sequence[float],
    attend: Callable[[Sequence[Tensor]], Tensor],
    add_norm: Callable[..., Tensor],
) -> Tensor:
    """`rates` are those of the three dropouts in the order of their use. `attend` takes query, key and value."""
    attention, output = layer.self_attn, layer.self_attn.out_proj

    def self_attention(input: Tensor, **options: Any) -> tuple[Tensor, ...]:
        options |= {"widths": [attention.embed_dim] * 3, "one_product": True}
        results = fp8_linear(layer, input, attention.in_proj_weight, attention.in_proj_bias, **options)
        context = attend([part.unflatten(-1, (attention.num_heads, attention.head_dim)) for part in results[:3]])
        if takes_fp8(context, output.weight, quietly=True):
            return *fp8_linear(layer, context, output.weight, None, keeps_input=True), *results[3:]
        return project(context, output.weight), *results[3:]

    def feed_forward(input: Tensor, **options: Any) -> tuple[Tensor, ...]:
        last = Last(ActivationForm(activation, False, rates[1]), layer.linear2.weight, None)
        return fp8_linear(layer, input, layer.linear1.weight, layer.linear1.bias, last, **options)

    if not layer.norm_first:
        hidden = add_norm(layer.norm1, *self_attention(src), src, input_bias=output.bias, p=rates[0])
        return add_norm(layer.norm2, *feed_forward(hidden), hidden, input_bias=layer.linear2.bias, p=rates[2])
    attended, src = self_attention(src, norm=layer_norm_of(layer.norm1), returns_input=True)
    branch, hidden = feed_forward(
        attended, norm=layer_norm_of(layer.norm2, src, output.bias, rates[0]), returns_input=True
    )
    return dropout_add(branch, hidden, rates[2], bias=layer.linear2.bias)
