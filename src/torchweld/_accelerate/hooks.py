"""Finds the hooks that a layer's graph would not run."""

import contextlib
from collections.abc import Iterator

from torch.nn import Module
from torch.nn.modules import module as registry

_GLOBAL_HOOKS = (
    registry._global_forward_pre_hooks,
    registry._global_forward_hooks,
    registry._global_backward_pre_hooks,
    registry._global_backward_hooks,
)
_CALL = Module.__call__, Module._call_impl


def _is_passive(hook: object) -> bool:
    """Our own hooks that only look for the modules in use say so, and look at a module's children themselves."""
    return getattr(hook, "_torchweld_passive", False)


def has_hooks(module: Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or any(_GLOBAL_HOOKS))


def all_calls_are_observed() -> bool:
    if (Module.__call__, Module._call_impl) != _CALL:
        return True
    return any(_GLOBAL_HOOKS) and not all(_is_passive(hook) for hooks in _GLOBAL_HOOKS for hook in hooks.values())


def hooked_part(module: Module) -> str | None:
    """The path of a module inside this one that has a hook. This runs on every call of a layer."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
            return name
        if child._modules and (path := hooked_part(child)):
            return f"{name}.{path}"
    return None


@contextlib.contextmanager
def hiding_passive_hooks() -> Iterator[None]:
    """Dynamo would make them part of the graph."""
    hidden = [(hooks, key, hook) for hooks in _GLOBAL_HOOKS for key, hook in hooks.items() if _is_passive(hook)]
    for hooks, key, _ in hidden:
        del hooks[key]
    try:
        yield
    finally:
        for hooks, key, hook in hidden:
            hooks[key] = hook
