"""Makes the name of our `torch.compile` backend known, without importing the libraries that keep lists of such names.

Dynamo also finds it by the package's entry point. Hugging Face Accelerate, and so the Trainer, takes only the members
of an enum, which has no such door.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "torchweld"


def _tell_dynamo(registry: Any) -> None:
    from torchweld._accelerate.backend import compile_graph

    if NAME not in registry._COMPILER_FNS:
        registry.register_backend(compile_graph, NAME)


def _tell_accelerate(dataclasses: Any) -> None:
    backends = dataclasses.DynamoBackend
    if (value := NAME.upper()) not in backends._value2member_map_:
        member: Any = str.__new__(backends, value)
        member._name_ = member._value_ = value
        backends._value2member_map_[value] = backends._member_map_[value] = member


_LISTS: dict[str, Callable[[Any], None]] = {
    "torch._dynamo.backends.registry": _tell_dynamo,
    "accelerate.utils.dataclasses": _tell_accelerate,
}


class _AfterImport:
    def __init__(self, waiting: set[str]) -> None:
        self._waiting = waiting

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        self._waiting.remove(name)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_tell(module: ModuleType) -> None:
                run(module)
                _LISTS[name](module)

            spec.loader.exec_module = run_and_tell
        return spec


def register() -> None:
    for name in _LISTS.keys() & sys.modules.keys():
        _LISTS[name](sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(_LISTS.keys() - sys.modules.keys()))
