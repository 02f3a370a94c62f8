"""DeepSpeed's BERT layer, whose parameters are shown to `TransformerLayer`'s fused forward under torch's names."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_probability
from torchweld._core.portable import keyword_only, refuse_scripting
from torchweld._transformer.layer import Masks, run_layer

_LAYER_IDS = itertools.count()
_WEIGHTS = ("attn_qkvw", "attn_ow", "attn_nw", "inter_w", "output_w", "norm_w")
_BIASES = ("attn_qkvb", "attn_ob", "attn_nb", "inter_b", "output_b", "norm_b")


class _Part:
    """A `SimpleNamespace`, which Dynamo cannot make."""

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)


def _check(config: Any) -> None:
    if config.hidden_size <= 0 or config.heads <= 0 or config.hidden_size % config.heads:
        raise ValueError(
            f"hidden_size must be a positive multiple of heads, got {config.hidden_size} and {config.heads}"
        )
    for name in ("attn_dropout_ratio", "hidden_dropout_ratio"):
        check_probability(name, getattr(config, name))


def _drawn(config: Any, shapes: Sequence[tuple[int, ...]]) -> tuple[list[Tensor], list[Tensor]]:
    if not config.initializer_range >= 0:
        raise ValueError(f"initializer_range must not be negative, got {config.initializer_range}")
    spreads = dict.fromkeys(_WEIGHTS, config.initializer_range)
    if config.adjust_init_range and config.local_rank == 0:
        if config.num_hidden_layers <= 0:
            raise ValueError(f"adjust_init_range needs num_hidden_layers, got {config.num_hidden_layers}")
        spreads["attn_ow"] = spreads["output_w"] = config.initializer_range / math.sqrt(2 * config.num_hidden_layers)
    weights = [
        torch.empty(shape).normal_(std=spreads[name]) if len(shape) == 2 else torch.ones(shape)
        for name, shape in zip(_WEIGHTS, shapes, strict=True)
    ]
    return weights, [torch.zeros(shape[0]) for shape in shapes]


def _given(weights: Sequence[Tensor], biases: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """As in DeepSpeed, the query's, key's and value's biases start at zero whatever is given."""
    if len(weights) != 8 or len(biases) != 8:
        raise ValueError(f"there must be 8 initial weights and 8 biases, got {len(weights)} and {len(biases)}")
    packed = torch.cat([weight.detach() for weight in weights[:3]])
    return [packed, *weights[3:]], [packed.new_zeros(len(packed)), *biases[3:]]


class DeepSpeedTransformerLayer(torch.nn.Module):
    """DeepSpeed's BERT layer, with its parameters and state, on the kernels of `TransformerLayer`.

    It takes `(config, initial_weights, initial_biases)`, with or without a `layer_id` before them. The initial lists
    run query, key, value, attention output, attention norm, intermediate, output and norm.
    """

    __prepare_scriptable__ = refuse_scripting

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        if args and isinstance(args[0], int):
            args, kwargs = args[1:], {"layer_id": args[0], **kwargs}
        self._build(*args, **kwargs)

    def _build(
        self,
        config: Any,
        initial_weights: Sequence[Tensor] | None = None,
        initial_biases: Sequence[Any] | None = None,
        *,
        layer_id: int | None = None,
    ) -> None:
        _check(config)
        self.config = copy.copy(config)
        self.config.layer_id = next(_LAYER_IDS) if layer_id is None else layer_id
        if config.local_rank >= 0 and torch.cuda.is_available():
            torch.cuda.set_device(config.local_rank)
        width = config.hidden_size
        inner = size if (size := getattr(config, "intermediate_size", -1)) > 0 else 4 * width
        shapes = [(3 * width, width), (width, width), (width,), (inner, width), (width, inner), (width,)]
        if initial_weights is None and initial_biases is None:
            weights, biases = _drawn(config, shapes)
        else:
            weights, biases = _given(initial_weights or (), initial_biases or ())
        for names, values, shape in zip(
            zip(_WEIGHTS, _BIASES, strict=True), zip(weights, biases, strict=True), shapes, strict=True
        ):
            for name, value, wanted in zip(names, values, (shape, shape[:1]), strict=True):
                if value.shape != wanted:
                    raise ValueError(f"{name} must have shape {wanted}, got {tuple(value.shape)}")
                self.register_parameter(
                    name, value if isinstance(value, torch.nn.Parameter) else torch.nn.Parameter(value)
                )

    def _as_torch_layer(self) -> Any:
        config, part = self.config, _Part
        width, eps = config.hidden_size, getattr(config, "layer_norm_eps", 1e-12)
        norms = [
            part(normalized_shape=(width,), weight=weight, bias=bias, eps=eps)
            for weight, bias in ((self.norm_w, self.norm_b), (self.attn_nw, self.attn_nb))
        ]
        first, second = norms if config.pre_layer_norm else reversed(norms)
        attention = part(
            in_proj_weight=self.attn_qkvw, in_proj_bias=self.attn_qkvb, embed_dim=width, num_heads=config.heads,
            out_proj=part(weight=self.attn_ow, bias=self.attn_ob), batch_first=True, training=self.training,
            dropout=config.attn_dropout_ratio,
        )  # fmt: skip
        hidden_dropout = part(p=config.hidden_dropout_ratio, training=self.training)
        return part(
            self_attn=attention, norm1=first, norm2=second, norm_first=config.pre_layer_norm,
            linear1=part(weight=self.inter_w, bias=self.inter_b),
            linear2=part(weight=self.output_w, bias=self.output_b),
            dropout=part(p=0.0, training=False), dropout1=hidden_dropout, dropout2=hidden_dropout,
        )  # fmt: skip

    @keyword_only("input", "input_mask")
    def forward(
        self,
        hidden_states: Any = None,
        attention_mask: Tensor | None = None,
        head_mask: Any = None,
        layer_head_mask: Any = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
        grads: Any = None,
        input: Tensor | None = None,
        input_mask: Tensor | None = None,
    ) -> Any:
        """The input is `[batch, length, width]`, and the mask `[batch, 1, 1, length]` is added to the scores.

        `input` and `input_mask` are the old names of the first two arguments.
        """
        unmet = head_mask, layer_head_mask, encoder_hidden_states, past_key_value, grads
        if output_attentions or any(value is not None for value in unmet):
            raise NotImplementedError(
                "this layer has no head mask, cross-attention, cache, attention output or list of debugging gradients"
            )
        source, mask = hidden_states if input is None else input, attention_mask if input_mask is None else input_mask
        if not isinstance(source, Tensor) or source.dim() != 3:
            raise ValueError(f"the input must be [batch, length, width], got {getattr(source, 'shape', source)}")
        batch, length = source.shape[:2]
        if mask is not None:
            if not mask.is_floating_point() or mask.shape not in ((batch, 1, 1, length), (1, 1, 1, length)):
                wanted = f"floats of shape {(batch, 1, 1, length)}"
                raise ValueError(f"the mask must be {wanted}, got {mask.dtype} of shape {tuple(mask.shape)}")
            mask = mask.detach()[:, 0, 0].expand(batch, length)
        config = self.config
        recompute = config.normalize_invertible, config.gelu_checkpoint
        out = run_layer(self._as_torch_layer(), "gelu_tanh", source, Masks(None, mask, False), *recompute)
        return (out,) if getattr(config, "return_tuple", False) else out
