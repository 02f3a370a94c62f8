"""Sends one attention module's call of torch's SDPA to our kernels, which are faster with dropout."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from torchweld._accelerate.swap import Forward
from torchweld._core.versions import innermost_function_mode
from torchweld._ops.attention.varlen.batched import attend_if_faster

_RECOMPUTING = ("torch.utils.checkpoint", "torch.autograd.function")


def dropout_names(module: Module) -> tuple[str, ...]:
    """The attributes and children that may hold its dropout rates."""
    numbers = (name for name, value in vars(module).items() if "drop" in name and isinstance(value, float))
    return *numbers, *(name for name, child in module.named_children() if isinstance(child, torch.nn.Dropout))


def drops(module: Module, names: tuple[str, ...]) -> bool:
    holders = (getattr(module, name, None) for name in names)
    return any(isinstance(rate := getattr(holder, "p", holder), float) and rate > 0 for holder in holders)


def _runs_again_alone() -> bool:
    """A part that the module checkpoints runs again outside it, on torch's kernel, and must draw the same mask."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code is not run_redirected.__code__:
        if frame.f_globals.get("__name__") in _RECOMPUTING:
            return True
        frame = frame.f_back
    return frame is None


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and set(types) <= {Tensor} and not _runs_again_alone():
            out = attend_if_faster(*args, **kwargs or {})
            if out is not None:
                return out
        return function(*args, **kwargs or {})


def run_redirected(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    with _Redirect():
        return forward(*args, **kwargs)


def run_directly(function: Forward, *args: Any) -> Any:
    """For our own code inside the module, which would pay for a detour on every look at a tensor."""
    mode = innermost_function_mode()
    if not isinstance(mode, _Redirect):
        return function(*args)
    mode.__exit__(None, None, None)
    try:
        return function(*args)
    finally:
        mode.__enter__()
