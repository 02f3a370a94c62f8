"""A norm's result that is computed only when the block's own code shows what follows the norm."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torchweld._accelerate.channel_norms import normalize

ACTIVATIONS: dict[Any, str] = {F.relu: "relu", torch.relu: "relu", F.silu: "silu", F.gelu: "gelu"}


def _cannot_fuse(fault: str) -> RuntimeError:
    return RuntimeError(f"a converted block {fault}. Call torchweld.decelerate on that block.")


class Pending:
    """Takes one residual and then an activation into the norm's pass. Any other use computes it as it stands."""

    def __init__(self, norm: Any, input: Tensor) -> None:
        self._norm, self._input = norm, input
        self._residual: Tensor | None = None
        self._value: Tensor | None = None
        self._spent = False
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        operands = (self._input,) if self._residual is None else (self._input, self._residual)
        return [operand._version for operand in operands if not operand.is_inference()]

    def _hold(self, residual: Tensor) -> "Pending":
        self._residual = residual
        self._versions += self._read_versions()[len(self._versions) :]
        return self

    def _compute(self, activation: str) -> Tensor:
        if self._read_versions() != self._versions:
            raise _cannot_fuse("changes a norm's input or residual in place before the activation")
        return normalize(self._norm, self._input, self._residual, activation)

    def settle(self) -> Tensor:
        if self._spent:
            raise _cannot_fuse("uses a norm's result twice, which it did not when it was traced")
        if self._value is None:
            self._value = self._compute("identity")
        return self._value

    @property
    def waits(self) -> bool:
        return self._value is None and not self._spent

    def _activate(self, activation: str, inplace: bool) -> Tensor:
        out = self._compute(activation)
        self._value, self._spent = out if inplace else None, not inplace
        return out

    def _takes(self, residual: Any) -> bool:
        if not self.waits or self._residual is not None or isinstance(self._norm, torch.nn.GroupNorm):
            return False
        alike = type(residual) is Tensor and residual.shape == self._input.shape
        return alike and residual.dtype == self._input.dtype and residual.device == self._input.device

    def __iadd__(self, other: Any) -> Any:
        other = other.settle() if isinstance(other, Pending) else other
        if not self._takes(other):
            return operator.iadd(self.settle(), other)
        return self._hold(other)

    def __add__(self, other: Any) -> Any:
        other = other.settle() if isinstance(other, Pending) else other
        if not self._takes(other):
            return self.settle() + other
        total, self._spent = Pending(self._norm, self._input), True
        total._versions = self._versions
        return total._hold(other)

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.add and len(args) == 2 and not kwargs and isinstance(args[1], Pending):
            return args[1] + args[0]
        activation = ACTIVATIONS.get(function) if len(args) == 1 else None
        if activation and args[0].waits and (args[0]._residual is None or activation == "relu"):
            tanh = kwargs.get("approximate") == "tanh"
            return args[0]._activate("gelu_tanh" if tanh else activation, kwargs.get("inplace", False))
        return function(*settled(args), **settled(kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.settle(), name)


def settled(values: Any) -> Any:
    return tree_map_only(Pending, Pending.settle, values)


def _after_settling(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.settle(), name)(*settled(others))


for _name in ("sub", "rsub", "mul", "rmul", "imul", "truediv", "matmul", "neg", "pow", "getitem", "gt", "lt"):
    setattr(Pending, f"__{_name}__", _after_settling(f"__{_name}__"))
