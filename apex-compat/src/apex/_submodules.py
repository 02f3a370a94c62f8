"""Programs reach subpackages as attributes after a bare `import apex`."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType


def import_on_access(package: str) -> Callable[[str], ModuleType]:
    def submodule(name: str) -> ModuleType:
        if name.startswith("__") or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}; see torchweld's docs/migration.md")
        return importlib.import_module(f"{package}.{name}")

    return submodule
