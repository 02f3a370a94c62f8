"""Tells the user's own code from that of libraries, whose globals and caches are not watched."""

import functools
import sys

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
# Their objects hold caches and counters, which change without changing a result.
_MACHINERY = (
    "torch._", "torch.distributed", "torch.fx", "triton", "torchweld._accelerate", "torchweld._capture",
    "torchweld._core", "torchweld._distributed.reducer", "torchweld._distributed.sender", "torchweld._engine",
)  # fmt: skip


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


@functools.cache
def is_library(package: str) -> bool:
    if package in ("torch", "torchweld"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (is_standard(package) or any(map(file.__contains__, _LIBRARY_FOLDERS)))


def is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def is_opaque(kind: type) -> bool:
    """Whether only the identity of such an object is watched."""
    module = kind.__module__ or ""
    return is_standard(package_of(module)) or module.startswith(_MACHINERY) or hasattr(kind, "_torchweld_opaque")
