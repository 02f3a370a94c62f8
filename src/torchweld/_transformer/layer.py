"""The fused transformer encoder layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.checks import check_boundaries, check_float, check_probability
from torchweld._core.portable import as_method, is_recording, keyword_only
from torchweld._core.precision import autocast_dtype
from torchweld._ops.dense.linear.steps import activate_linear, project
from torchweld._ops.dense.pointwise.api import dropout_add
from torchweld._ops.norm.layer_norm.api import normalize
from torchweld._transformer import portable
from torchweld._transformer.attention import attend_heads, attend_packed, check_input, project_self
from torchweld._transformer.fp8_layer import gains_by_fp8, run_fp8_layer
from torchweld._transformer.masks import check_masks


def activation_name(activation: str | Callable[[Tensor], Tensor]) -> str:
    """Our name for one of torch's activation functions or modules."""
    if isinstance(activation, torch.nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    modules = {"relu": torch.nn.ReLU, "silu": torch.nn.SiLU, "sigmoid": torch.nn.Sigmoid}
    for name, function in ACTIVATIONS.items():
        if activation in (name, function) or type(activation) is modules.get(name):
            return name
    raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, or torch's form of one, got {activation!r}")


class TransformerLayer(torch.nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` with all the work between its matrix products fused.

    The arguments, results and `state_dict` are torch's. The submodules hold the parameters and are not called.

    Args:
        activation: "relu", "gelu", "gelu_tanh", "silu" or "sigmoid", or torch's function or module for one of them.
        attention_dropout: Dropout on the attention probabilities; `dropout` by default.
        activation_dropout: Dropout after the activation; `dropout` by default. BERT and GPT have none.
        recompute_norm: Rebuild the norms' inputs from their outputs in backward. See `layer_norm`'s `memory_efficient`.
        recompute_activation: Compute the activation again in backward instead of keeping it.
        fp8: Multiply in FP8, as `accelerate` does. The attention's output projection does so from a `d_model` of 1152
            on. A layer that is too narrow to gain at all warns once.
    """

    fp8 = False  # For older pickles.
    _portable = as_method(portable.encoder_layer, "_portable")

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        attention_dropout: float | None = None,
        activation_dropout: float | None = None,
        recompute_norm: bool = False,
        recompute_activation: bool = False,
        fp8: bool = False,
    ) -> None:
        if d_model <= 0 or nhead <= 0 or d_model % nhead:
            raise ValueError(f"d_model must be a positive multiple of nhead, got {d_model} and {nhead}")
        attention_dropout = dropout if attention_dropout is None else attention_dropout
        activation_dropout = dropout if activation_dropout is None else activation_dropout
        check_probability("dropout", dropout)
        check_probability("attention_dropout", attention_dropout)
        check_probability("activation_dropout", activation_dropout)
        name = activation_name(activation)
        super().__init__(
            d_model, nhead, dim_feedforward, dropout, ACTIVATIONS[name], layer_norm_eps,
            batch_first, norm_first, bias, device, dtype,
        )  # fmt: skip
        self.self_attn.dropout, self.dropout.p = attention_dropout, activation_dropout
        self._activation_name, self.fp8 = name, fp8
        self.recompute_norm, self.recompute_activation = recompute_norm, recompute_activation

    @keyword_only("cu_seqlens")
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """As torch's, except that `is_causal` needs no `src_mask`.

        Args:
            cu_seqlens: Makes `src` a packed batch, `[tokens, d_model]`, as in `varlen_attention`. It takes no masks.
        """
        if torch.jit.is_scripting():
            return self._portable(src, self._activation_name, (src_mask, src_key_padding_mask, is_causal), cu_seqlens)
        masks = Masks(src_mask, src_key_padding_mask, is_causal, cu_seqlens)
        options = self.recompute_norm, self.recompute_activation, self.fp8
        return run_layer(self, self._activation_name, src, masks, *options)


class Masks(NamedTuple):
    attention: Tensor | None
    padding: Tensor | None
    is_causal: bool
    cu_seqlens: Tensor | None = None


def run_layer(
    layer: torch.nn.TransformerEncoderLayer,
    activation: str,
    src: Tensor,
    masks: Masks,
    recompute_norm: bool = False,
    recompute_activation: bool = False,
    fp8: bool = False,
) -> Tensor:
    """The fused forward of any encoder layer with torch's submodules."""
    if is_recording():
        return portable.encoder_layer(layer, src, activation, masks[:3], masks.cu_seqlens)
    check_float("src", src)
    attention = layer.self_attn
    if src.is_nested:  # What torch.nn.TransformerEncoder passes at inference, for torch's own fast path.
        return torch.nn.TransformerEncoderLayer.forward(layer, src, masks.attention, masks.padding, masks.is_causal)
    if src.dim() == 2 and masks.cu_seqlens is None:
        axis = 0 if attention.batch_first else 1
        masks = Masks(masks.attention, None if masks.padding is None else masks.padding[None], masks.is_causal)
        batch = src.unsqueeze(axis)
        return run_layer(layer, activation, batch, masks, recompute_norm, recompute_activation, fp8).squeeze(axis)
    _check(attention, src, masks)

    def attend(heads: Sequence[Tensor]) -> Tensor:
        if masks.cu_seqlens is None:
            return attend_heads(attention, heads, masks.attention, masks.padding, masks.is_causal)[0]
        return attend_packed(attention, heads, masks.cu_seqlens, masks.is_causal)

    def self_attention(input: Tensor) -> Tensor:
        return project(attend(project_self(attention, input)), attention.out_proj.weight)

    def feed_forward(input: Tensor) -> Tensor:
        return activate_linear(
            project(input, layer.linear1.weight), activation, layer.linear2.weight,
            input_bias=layer.linear1.bias, p=_rate(layer.dropout), recompute=recompute_activation,
        )  # fmt: skip

    def add_norm(norm: torch.nn.LayerNorm, input: Tensor, residual: Tensor | None, **options: Any) -> Any:
        return normalize(
            input, residual, norm.normalized_shape, norm.weight, norm.bias, norm.eps, center=True,
            memory_efficient=recompute_norm, **options,
        )  # fmt: skip

    if fp8 and gains_by_fp8(layer, src):
        rates = [_rate(dropout) for dropout in (layer.dropout1, layer.dropout, layer.dropout2)]
        return run_fp8_layer(layer, activation, src, rates, attend, add_norm)
    # Each block leaves its output bias to the pass that adds the residual.
    first = {"input_bias": attention.out_proj.bias, "p": _rate(layer.dropout1)}
    if not layer.norm_first:
        hidden = add_norm(layer.norm1, self_attention(src), src, **first)
        return add_norm(
            layer.norm2, feed_forward(hidden), hidden, input_bias=layer.linear2.bias, p=_rate(layer.dropout2)
        )
    # These norms feed matrix products alone, so under autocast they write the products' dtype directly.
    options = {"out_dtype": autocast_dtype(src) or src.dtype, "return_sum": True}
    normed, src = add_norm(layer.norm1, src, None, **options)
    normed, hidden = add_norm(layer.norm2, self_attention(normed), src, **first, **options)
    return dropout_add(feed_forward(normed), hidden, _rate(layer.dropout2), bias=layer.linear2.bias)


def _rate(dropout: torch.nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0


def _check(attention: torch.nn.MultiheadAttention, src: Tensor, masks: Masks) -> None:
    check_input("src", src, 3 if masks.cu_seqlens is None else 2, attention.embed_dim, attention.out_proj.weight)
    if masks.cu_seqlens is None:
        batch, length = src.shape[:2] if attention.batch_first else (src.shape[1], src.shape[0])
        check_masks(masks.attention, masks.padding, batch, attention.num_heads, length, length, src.device)
    elif masks.attention is not None or masks.padding is not None:
        raise ValueError("a packed batch must have no src_mask and no src_key_padding_mask")
    else:
        check_boundaries("cu_seqlens", masks.cu_seqlens, src)
