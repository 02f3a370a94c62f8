"""Puts a view of its config on each of transformers' experts modules, and takes it off again."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from torchweld._accelerate.experts.marks import marked_forward
from torchweld._accelerate.experts.trial import agrees
from torchweld._accelerate.reader import is_reading

_LIBRARY, _ENTRY = "transformers.integrations.moe", "_torchweld_marks"


class ConfigView:
    """The model's config, except to a layer that is being read. Saved models name this class.

    Args:
        replaceable: The implementations that were found to compute what the marks stand for.
        tried: The module's settings at that time.
    """

    _config: Any
    _registry: Any
    _tried: dict[str, Any]
    _replaceable: dict[str, Callable[..., Any] | None]

    def __init__(self, config: Any, replaceable: tuple[str, ...], tried: dict[str, Any]) -> None:
        library = importlib.import_module(_LIBRARY)
        library.ALL_EXPERTS_FUNCTIONS[_ENTRY] = _forward
        functions = {name: getattr(library, f"{name}_experts_forward", None) for name in replaceable}
        vars(self).update(_config=config, _registry=library.ALL_EXPERTS_FUNCTIONS, _replaceable=functions, _tried=tried)

    @property
    def _experts_implementation(self) -> str | None:
        chosen = self._config._experts_implementation
        if not (torch.compiler.is_dynamo_compiling() and is_reading()):
            return chosen
        # A user may register another function under one of transformers' names.
        name = chosen or "eager"
        return _ENTRY if name in self._replaceable and self._registry.get(name) is self._replaceable[name] else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Copying and pickling must not take the config's methods for the view's.
            raise AttributeError(name)
        return getattr(self._config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ConfigView, (self._config, tuple(self._replaceable), self._tried)


def _settings(module: Any) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if type(value) in (bool, int, float, str, type(None))}
    public = {name: value for name, value in plain.items() if not name.startswith("_") and name != "training"}
    return public | {"_apply_gate": type(module)._apply_gate}


def _forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Our entry in the registry. Dynamo never sees a module's own loop, so it cannot notice what else that reads."""
    if module.config._config._experts_implementation in (None, "eager"):
        for name, tried in module.config._tried.items():
            if name == "_apply_gate":
                is_same = name not in module.__dict__ and type(module)._apply_gate is tried
            else:
                is_same = getattr(module, name) == tried
            if not is_same:
                raise ValueError(f"{name} has changed since the experts' loop was tried")
    return marked_forward(module, *args, **kwargs)


def _declared_forward(module: Module) -> Callable[..., Any] | None:
    """The `forward` that transformers' decorator made, if it looks in the usual registry."""
    if (library := sys.modules.get(_LIBRARY)) is None or "config" not in vars(module):
        return None
    for kind in type(module).__mro__:
        forward = vars(kind).get("forward")
        if inspect.isfunction(forward) and forward.__globals__ is vars(library):
            registry = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
            return forward if registry is library.ALL_EXPERTS_FUNCTIONS else None
    return None


def is_experts(module: Module) -> bool:
    return _declared_forward(module) is not None


def _replaceable(module: Module, forward: Callable[..., Any]) -> tuple[str, ...]:
    found = tuple(name for name in ("eager", "grouped_mm", "batched_mm") if agrees(module, forward, name))
    return (*found, "auto") if {"grouped_mm", "batched_mm"} <= set(found) else found


def attach(model: Module) -> None:
    verdicts: dict[Any, tuple[str, ...]] = {}
    for module in model.modules():
        if forward := _declared_forward(module):
            detach(module)
            settings = _settings(module)
            if (key := (*map(type, module.modules()), *settings.items())) not in verdicts:
                verdicts[key] = _replaceable(module, forward)
            vars(module)["config"] = ConfigView(module.config, verdicts[key], settings)


def detach(model: Module) -> None:
    for module in model.modules():
        if isinstance(view := vars(module).get("config"), ConfigView):
            vars(module)["config"] = view._config
