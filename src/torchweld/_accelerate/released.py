"""Loads models that release 0.1.0 converted and `torch.save` stored whole. `_old_paths` sends their pickles here.

That release gave each converted module a subclass, and a record of its fusion. Both are dropped as the module loads,
and it is converted in today's way.
"""

import functools
from typing import Any

from torchweld._accelerate.api import accelerate


class Fusion:
    """Stands for any part of such a record."""

    def __new__(cls, *fields: Any) -> "Fusion":
        return super().__new__(cls)


class LossFusion(Fusion):
    pass


@functools.cache
def _loading(base: Any) -> type:
    def set_state(module: Any, state: dict[str, Any]) -> None:
        fusion = state.pop("_torchweld_fusion", None)
        module.__class__ = base
        module.__setstate__(state)
        accelerate(module, fuse_loss=isinstance(fusion, LossFusion))

    return type(base)(base.__name__, (base,), {"__setstate__": set_state, "__module__": base.__module__})


def blank(base: type) -> Any:
    return object.__new__(_loading(base))
