"""Whether a module's work may be done without calling it."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as hook_registry

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def has_plain_parameters(module: Module) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, module._parameters.values()))


def is_unobserved(module: Module) -> bool:
    """Whether calling the module does no more than its class's forward, on ordinary tensors."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    if hooks or "forward" in module.__dict__ or hook_registry._has_any_global_hook():
        return False
    return has_plain_parameters(module)
