"""The rule for torch's own attention and encoder layer."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from torchweld._accelerate import probe
from torchweld._accelerate.swap import Forward, Fusion, Unfit, acts_as, own_class, suit_kernels
from torchweld._core.modules import has_plain_parameters, is_unobserved
from torchweld._transformer.attention import MultiheadAttention
from torchweld._transformer.layer import Masks, activation_name, run_layer

_LAYER_PARTS: dict[str, type[nn.Module]] = {
    "self_attn": nn.MultiheadAttention,
    **dict.fromkeys(("linear1", "linear2"), nn.Linear),
    **dict.fromkeys(("norm1", "norm2"), nn.LayerNorm),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), nn.Dropout),
}


def _is_plain(attention: Any) -> bool:
    extended = attention.bias_k is not None or attention.add_zero_attn
    return not extended and has_plain_parameters(attention) and has_plain_parameters(attention.out_proj)


def _layer_inputs(
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = False,
) -> tuple[Tensor, Masks]:
    return src, Masks(src_mask, src_key_padding_mask, bool(is_causal))


def _activation(layer: Any) -> str | None:
    if isinstance(layer.activation, nn.Module) and not is_unobserved(layer.activation):
        return None
    try:
        return activation_name(layer.activation)
    except ValueError:
        return None


@dataclasses.dataclass(frozen=True)
class EncoderLayerFusion(Fusion):
    kind = "transformer layer"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        src, masks = _layer_inputs(*args, **kwargs)
        children, activation = module._modules, _activation(module)
        whole = all(
            acts_as(children[name], kind) and is_unobserved(children[name]) for name, kind in _LAYER_PARTS.items()
        )
        # Without gradients, torch has a fused path of its own.
        if not (
            activation and whole and torch.is_grad_enabled() and _is_plain(module.self_attn) and suit_kernels([src])
        ):
            return original(module, *args, **kwargs)
        return run_layer(module, activation, src, masks)

    def check(self, module: Any) -> None:
        probe.compare(module, self, torch.randn(2, 3, module.self_attn.embed_dim))


@dataclasses.dataclass(frozen=True)
class AttentionFusion(Fusion):
    kind = "multi-head attention"

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        query = args[0] if args else kwargs.get("query")
        fused = torch.is_grad_enabled() and _is_plain(module) and suit_kernels([query])
        return (MultiheadAttention.forward if fused else original)(module, *args, **kwargs)

    def check(self, module: Any) -> None:
        probe.compare(
            module, self, *(torch.randn(3, 3, width) for width in (module.embed_dim, module.kdim, module.vdim))
        )


def match(module: nn.Module) -> Fusion | None:
    if acts_as(module, nn.MultiheadAttention):
        if module.bias_k is not None or module.add_zero_attn:
            raise Unfit("add_bias_kv and add_zero_attn have no fused form")
        return AttentionFusion()
    if not acts_as(module, nn.TransformerEncoderLayer):
        return None
    if any(
        getattr(own_class(module), name) is not getattr(nn.TransformerEncoderLayer, name)
        for name in ("_sa_block", "_ff_block")
    ):
        raise Unfit("its class replaces a part of torch's layer")
    if _activation(module) is None:
        raise Unfit("its activation has no fused form")
    return EncoderLayerFusion()
