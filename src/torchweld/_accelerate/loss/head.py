"""Finds the layers that make a model's logits. They are found at each call, since PEFT and resizing replace them."""

from typing import Any

import torch
from torch.nn import Linear, Module

_LIBRARIES = ("torch.", "transformers.", "peft.")


class Head:
    """
    Attributes:
        products: The linear layers that are as wide as the logits: the output layer, its copies and its adapters.
        path: The modules, below the model, that the logits come out of.
        problem: Why the loss cannot be fused, as far as can be told without running the model.
    """

    def __init__(self, model: Any, output: Module) -> None:
        inside = _modules(output)
        linears = [module for module in inside if _is_linear(module)]
        classes = max([layer.out_features for layer in linears] + [0])
        self.products = [layer for layer in linears if layer.out_features == classes]
        self.path = (_between(model, output) or []) + inside
        self.problem = None
        if not linears:
            self.problem = f"its output layer is a {type(output).__name__}, not a plain linear layer"
        elif any(module._backward_hooks or module._backward_pre_hooks for module in self.path):
            self.problem = "a backward hook on its output layer needs the gradient of the logits"

    def is_library_code(self) -> bool:
        """Whether only torch, transformers and PEFT see the logits on their way out of the head."""
        return all(is_from_library(type(module)) and not _is_wrapped(module) for module in self.path)

    def keeps_weights(self) -> bool:
        """Whether the weights are sure to stay as they are until the loss. Sharding may free them before it."""
        return all(map(_keeps_weights, self.path))


def is_from_library(code: Any) -> bool:
    return code.__module__.startswith(_LIBRARIES)


def row_layers(model: Any) -> list[Module]:
    """The linear layers between a masked LM's body and its output layer, where rows could start to be skipped."""
    body = getattr(model, "base_model", model)
    if body is model or hasattr(model, "generate"):
        return []
    head = [module for child in model.children() if child is not body for module in _modules(child)]
    return [] if any(map(_is_wrapped, head)) else [module for module in head if _is_linear(module)]


def _is_linear(module: Any) -> bool:
    return isinstance(module, Linear) and type(module).forward is Linear.forward


def _is_wrapped(module: Module) -> bool:
    return len(module._forward_hooks) > 0 or "forward" in module.__dict__


def _modules(module: Module) -> list[Any]:
    found = [module]
    for child in module._modules.values():
        if child is not None:
            found += _modules(child)
    return found


def _between(parent: Module, target: Module) -> list[Module] | None:
    """The modules that hold the target, below the parent. A head mostly comes last, so the search starts there."""
    children = [child for child in parent._modules.values() if child is not None]
    if any(child is target for child in children):
        return []
    for child in children[::-1]:
        below = _between(child, target)
        if below is not None:
            return [child, *below]
    return None


def _keeps_weights(module: Any) -> bool:
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        return len(module._forward_hooks) == 1 and not any(getattr(x, "_reshard_after_forward", True) for x in groups)
    if module._forward_hooks or type(module).__module__.startswith(torch.distributed.__name__):
        return False
    # A dispatch hook that offloads a weight replaces the parameter, and leaves the tensor as it was.
    return "forward" not in vars(module) or "_hf_hook" in vars(module)
