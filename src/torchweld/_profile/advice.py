"""What in torchweld would replace an op."""

import re
from collections.abc import Collection

from torchweld._profile.attribution import Key

_ACCELERATE = "accelerate(model)"
_OPTIMIZERS = {name: name for name in ("Adam", "AdamW", "SGD", "Adagrad", "Adafactor", "SparseAdam")}
_OPTIMIZERS |= {"Lamb": "LAMB", "NvNovoGrad": "NovoGrad", "FusedAdam": "AdamW", "FusedLAMB": "LAMB", "FusedSGD": "SGD"}

# Modules that write a norm out in small ops, by the end of their class's name.
_NORMS = {"RMSNorm": "rms_norm", "T5LayerNorm": "rms_norm", "LayerNorm": "layer_norm"}
# A pattern of op names, the function that replaces them, and whether `accelerate` puts it in.
_OPS = [
    (r"native_layer_norm", "layer_norm", True),
    (r"_fused_rms_norm", "rms_norm", True),
    (r"(native|cudnn)_batch_norm", "batch_norm", True),
    (r"native_group_norm", "group_norm", True),
    (r"gelu", "bias_activation", True),
    (r"native_dropout", "dropout_add", True),
    (r"_log_softmax|nll_loss(2d)?_(forward|backward)", "cross_entropy", False),
    (r"_softmax", "masked_softmax", False),
    (r"_embedding_bag", "embedding_bag", False),
    (r"embedding(_dense_backward)?$", "embedding", False),
]


def _function(key: Key, neighbours: Collection[str]) -> tuple[str, bool] | None:
    op, kind = key.op.removeprefix("aten::"), key.place.kind
    if norm := next((name for ending, name in _NORMS.items() if kind.endswith(ending)), None):
        return norm, True
    if re.search("MLP|FeedForward|GLU", kind) and op == "mul":
        return "swiglu", True
    if "Attention" in kind and "aten::neg" in neighbours and op in ("neg", "cat", "mul", "add"):
        return "rotary", True
    if "GELU" in kind:
        return "bias_activation", True
    return next(((name, converted) for pattern, name, converted in _OPS if re.match(pattern, op)), None)


def replacement(key: Key, neighbours: Collection[str]) -> str:
    """`neighbours` are the ops of the same module. Empty if torchweld has nothing better."""
    place = key.place
    if place.ours or not key.op.startswith("aten::"):
        return ""
    if key.phase == "optimizer":
        return f"optim.{_OPTIMIZERS[place.kind]}" if place.kind in _OPTIMIZERS else ""
    if key.phase == "other" and "aten::_foreach_norm" in neighbours and key.op.startswith("aten::_foreach_"):
        return "optim.clip_grad_norm_"
    name, converted = _function(key, neighbours) or ("", False)
    if name == "cross_entropy" and re.search("For(Causal|Masked)LM|LMHead|ForConditionalGeneration", place.kind):
        return "accelerate(model, fuse_loss=True)"
    if converted and place.path and not place.accelerated:
        return f"{_ACCELERATE}, or functional.{name}"
    return name and f"functional.{name}"
