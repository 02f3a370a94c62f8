"""Gives exported classes and functions their public module, which is the one that pickles and reprs then name."""

import inspect
import sys
from typing import Any

_SOURCE_FILES: dict[type, str] = {}
_getfile = inspect.getfile


def publish(module_name: str) -> None:
    """Claims for a public module what it exports from private ones, and does the same for the modules it exports."""
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            publish(value.__name__)
        elif value.__module__.startswith("torchweld.") and "._" in value.__module__ and value.__name__ == name:
            first_line = vars(value).get("__firstlineno__")  # Python 3.13 drops it when the module is set.
            if inspect.isclass(value):
                _SOURCE_FILES[value] = _getfile(value)
            value.__module__ = module_name
            if first_line is not None:
                value.__firstlineno__ = first_line


def _source_file(object: Any) -> str:
    return _SOURCE_FILES[object] if isinstance(object, type) and object in _SOURCE_FILES else _getfile(object)


# `inspect` looks for a class's source in the file of its `__module__`, and has no hook. torch.package does the same.
inspect.getfile = _source_file
