"""Functions whose arguments O1 casts beside those that autocast knows."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from apex.amp._amp_state import _amp_state
from apex.amp._casts import AmpHandle
from apex.amp._models import cast_floats

_Function = Callable[..., Any]


def _casting(function: _Function, dtype: torch.dtype | None) -> _Function:
    """With no dtype, arguments of mixed precision become fp32."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        handle = _amp_state.handle
        if not handle.is_active():
            return function(*args, **kwargs)
        if dtype is None:
            present = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
            if not {torch.float16, torch.float32} <= present:
                return function(*args, **kwargs)
        args, kwargs = cast_floats((args, kwargs), dtype or torch.float32, handle._before)
        if dtype == torch.float16:
            return function(*args, **kwargs)
        with handle._disable_casts():
            return function(*args, **kwargs)

    return call


def half_function(fn: _Function) -> _Function:
    return _casting(fn, torch.float16)


def float_function(fn: _Function) -> _Function:
    return _casting(fn, torch.float32)


def promote_function(fn: _Function) -> _Function:
    return _casting(fn, None)


# Autocast refuses this loss even in fp32, where Apex lets it through.
_REGISTERED: list[tuple[Any, str, Callable[[_Function], _Function]]] = [
    (torch.nn.functional, "binary_cross_entropy", float_function)
]


def _register(wrap: Callable[[_Function], _Function], module: Any, name: str) -> None:
    """Nothing changes until O1 starts."""
    if not hasattr(module, name):
        raise ValueError(f"{module} has no function named {name!r}")
    _REGISTERED.append((module, name, wrap))


register_half_function = functools.partial(_register, half_function)
register_float_function = functools.partial(_register, float_function)
register_promote_function = functools.partial(_register, promote_function)


def start_casting(devices: Collection[str]) -> AmpHandle:
    _amp_state.handle._deactivate()
    handle = _amp_state.handle = AmpHandle(devices)
    for module, name, wrap in _REGISTERED if devices else ():
        handle._patch(module, name, wrap(getattr(module, name)))
    return handle


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle:
    """Starts O1's casts alone, on the GPU if there is one. Loss scaling needs `initialize`."""
    return start_casting(["cuda" if torch.cuda.is_available() else "cpu"] if enabled else [])
