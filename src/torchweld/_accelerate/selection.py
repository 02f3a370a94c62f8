"""Which of a model's modules become units.

Dynamo's time grows with what it reads, so a module that repeats a layer is not read: the layer is, once. Every module
inside a layer is a unit too, for the calls in which the layer has to run as it is written.
"""

import collections
from collections.abc import Iterator

import torch
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm

from torchweld._accelerate.experts.config_view import is_experts
from torchweld._accelerate.unit import is_compiled_by_user

LAYER = "layer"
_TORCH_LEAVES: dict[type, str] = {
    torch.nn.LayerNorm: "LayerNorm",
    torch.nn.RMSNorm: "RMSNorm",
    torch.nn.GroupNorm: "GroupNorm",
    torch.nn.MaxPool2d: "MaxPool2d",
    **dict.fromkeys((torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d), "BatchNorm"),
}
_LISTS = torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ModuleDict
# In modules that hold tensors of their own.
_SMALLEST_LAYER, _LARGEST_LAYER = 3, 64


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _size(module: Module) -> int:
    return sum(bool(part._parameters or part._buffers) for part in module.modules())


def _is_stack(module: Module) -> bool:
    if not isinstance(module, _LISTS):
        return False
    layers = collections.Counter(type(child) for child in module.children() if _size(child) >= _SMALLEST_LAYER)
    return bool(layers) and (len(module) == 1 or max(layers.values()) > 1)


def is_ours(module: Module) -> bool:
    return any(kind.__module__.startswith("torchweld.") for kind in type(module).__mro__)


def _looks_like_a_norm(module: Module) -> bool:
    """A library's own norm. What it computes is found out when it is read."""
    tensors = [tensor for tensor in (*module._parameters.values(), *module._buffers.values()) if tensor is not None]
    if any(torch.nn.parameter.is_lazy(tensor) or sum(size > 1 for size in tensor.shape) > 1 for tensor in tensors):
        return False
    has_eps = any("eps" in name for name in vars(module))
    return not type(module).__module__.startswith("torch.nn") and (has_eps or "norm" in type(module).__name__.lower())


def _norm_kind(module: Module) -> str:
    name = type(module).__name__.lower()
    return next((kind for kind in _TORCH_LEAVES.values() if kind.lower() in name), "norm")


def kind_of(module: Module) -> str | None:
    """What the report calls the module before it has run; None if it is not to be converted."""
    if is_ours(module) or isinstance(module, torch.jit.ScriptModule) or type(module).forward is Module.forward:
        return None
    if kind := next((kind for base, kind in _TORCH_LEAVES.items() if isinstance(module, base)), None):
        return kind
    if isinstance(module, _BatchNorm):
        return None if isinstance(module, torch.nn.SyncBatchNorm) else "BatchNorm"
    if is_experts(module):
        return "experts"
    if not module._modules:
        return _norm_kind(module) if _looks_like_a_norm(module) else None
    size = _size(module)
    # Such a model's forward makes masks and caches, and takes slower ways when it finds that it is being traced.
    is_whole_model = hasattr(module, "get_input_embeddings")
    if is_whole_model or size == 0 or any(map(is_compiled_by_user, module.modules())):
        return None
    # Only so can a ResNet's stem, which has no module of its own, be fused.
    if any(isinstance(child, _BatchNorm) for child in module.children()):
        return LAYER if size <= 2 * _LARGEST_LAYER else None
    return None if size > _LARGEST_LAYER or any(map(_is_stack, module.modules())) else LAYER


def modules_to_convert(model: Module, is_repeated: bool = True) -> Iterator[tuple[Module, bool]]:
    """Each module, and whether it is a repeated layer: one in a list and in no other layer, or the model itself.

    A module that the user has compiled is left to the compiler, with all that it holds.
    """
    if is_compiled_by_user(model):
        return
    if kind := kind_of(model):
        yield model, is_repeated and kind == LAYER
    for child in model.children():
        for module, repeats in modules_to_convert(child, isinstance(model, _LISTS)):
            yield module, repeats and not kind
