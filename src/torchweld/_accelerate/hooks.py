"""Finds the hooks that a layer's graph would not run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as registry

_GLOBAL_HOOKS = (
    registry._global_forward_pre_hooks,
    registry._global_forward_hooks,
    registry._global_backward_pre_hooks,
    registry._global_backward_hooks,
)
_CALL = Module.__call__, Module._call_impl


def _is_idle(hook: Any) -> bool:
    """Asked once for hidden states, transformers leaves hooks for good. Each acts only while its output is wanted."""
    if getattr(hook, "__name__", None) != "output_capturing_hook" or not hook.__module__.startswith("transformers."):
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if (collector := hook.__globals__.get("_active_collector")) is None or "key" not in cells:
        return False
    return cells["key"].cell_contents not in (collector.get() or ())


def has_hooks(module: Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or any(_GLOBAL_HOOKS))


def all_calls_are_observed() -> bool:
    return any(_GLOBAL_HOOKS) or (Module.__call__, Module._call_impl) != _CALL


def hooked_part(module: Module) -> str | None:
    """The path of a module inside this one that has a hook. This runs on every call of a layer."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
            return name
        if child._forward_hooks and not all(map(_is_idle, child._forward_hooks.values())):
            return name
        if child._modules and (path := hooked_part(child)):
            return f"{name}.{path}"
    return None


@contextlib.contextmanager
def hiding_idle_hooks(module: Module) -> Iterator[None]:
    """Dynamo would make them part of the graph."""
    inner = [part._forward_hooks for part in module.modules()]
    hidden = [(hooks, dict(hooks)) for hooks in inner if hooks and all(map(_is_idle, hooks.values()))]
    for hooks, _ in hidden:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in hidden:
            hooks.update(entries)
