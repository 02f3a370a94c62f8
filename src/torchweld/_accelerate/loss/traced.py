"""What stands in for a deferred value while Dynamo traces, which cannot make a tensor with no storage.

It is no tensor, so it is only for code that is known not to mind: that of transformers and PEFT.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchweld._accelerate.loss.deferred import Deferred
from torchweld._accelerate.loss.rules import follow, needs_logits


def _real(value: Any, reason: str) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_real(each, reason) for each in value])
    return value.deferred.real(reason) if isinstance(value, Traced) else value


def _call(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not any(isinstance(value, Traced) for value in kwargs.values()):
        result = follow(name, function, [x.deferred if isinstance(x, Traced) else x for x in args], kwargs)
        if result is not None:
            return Traced(result) if isinstance(result, Deferred) else result
    reason = needs_logits(name)
    return function(*_real(list(args), reason), **{key: _real(value, reason) for key, value in kwargs.items()})


def _method(name: str, function: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def of_tensor(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    chosen = function or of_tensor

    def method(*args: Any, **kwargs: Any) -> Any:
        return _call(name, chosen, args, kwargs)

    return method


class Traced:
    def __init__(self, deferred: Deferred) -> None:
        self.deferred = deferred
        self.shape, self.ndim = torch.Size(deferred.shape), len(deferred.shape)
        self.dtype, self.device = deferred.dtype, deferred.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    to, float, contiguous, tanh = _method("to"), _method("float"), _method("contiguous"), _method("tanh")
    view, reshape, flatten = _method("view"), _method("reshape"), _method("flatten")
    __getitem__, __setitem__ = _method("__getitem__", operator.getitem), _method("__setitem__", operator.setitem)
    __add__ = __radd__ = _method("add", operator.add)
    __mul__ = __rmul__ = _method("mul", operator.mul)
    __sub__, __truediv__ = _method("sub", operator.sub), _method("div", operator.truediv)
    __pow__, __matmul__ = _method("pow", operator.pow), _method("matmul", operator.matmul)
    __neg__, __rsub__ = _method("neg"), _method("__rsub__")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "deferred":
            raise AttributeError(name)
        return getattr(self.deferred.real(needs_logits(name)), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function.__name__, function, args, kwargs or {})
