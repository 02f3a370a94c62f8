"""Marks calls with profiler ranges, which `torch.autograd.profiler.emit_nvtx` also passes on to NVTX."""

import functools
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def _describe(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return {"name": name, "type": "tensor", "shape": tuple(value.shape), "dtype": dtype}
    if isinstance(value, list | tuple):
        return {"name": name, "type": type(value).__name__, "value": [_describe("", item) for item in value]}
    described = {"name": name, "type": type(value).__name__}
    return described | {"value": str(value)} if isinstance(value, int | float | torch.dtype) else described


def _marked(module: str, function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """A range's name is the `repr` of a dict."""
    if not torch.autograd._profiler_enabled():
        return function(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
        trace = [f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(_LIBRARIES)]
        arguments = [*(_describe("", value) for value in args), *(_describe(*item) for item in kwargs.items())]
    with torch.profiler.record_function(repr({"mod": module, "op": name, "args": arguments, "traceMarker": trace})):
        return function(*args, **kwargs)


class _Marker(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None) or "Tensor"
        if name in ("__get__", "__set__", "backward") or "profiler" in module:
            return func(*args, **kwargs or {})
        return _marked(module, func, name, *args, **kwargs or {})


@functools.cache
def init() -> TorchFunctionMode:
    """Marks every call of torch's functions and tensor methods in this thread, while a profiler runs."""
    return _Marker().__enter__()


def wrap(mod: Any, fn_name: str) -> None:
    """Marks the calls of one function of a module, or one method of a class."""
    function = getattr(mod, fn_name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _marked(getattr(mod, "__name__", type(mod).__name__), function, fn_name, *args, **kwargs)

    setattr(mod, fn_name, call)
