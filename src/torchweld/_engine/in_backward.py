"""Ties a table to the optimizer that updates it during backward, where nobody calls that optimizer.

It must therefore find out for itself that another optimizer has taken its place, or that the loss was scaled. Torch has
no hook for either, so the first such optimizer wraps `Optimizer.add_param_group` and `GradScaler.scale`. The wrappers
only observe.
"""

import functools
import gc
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchweld._engine.row_update import RowGradient

_ATTRIBUTE = "_torchweld_updater"
_HANDLES = itertools.count()
_UPDATERS: weakref.WeakValueDictionary[int, "Updater"] = weakref.WeakValueDictionary()
_SCALED_BACKWARDS: weakref.WeakSet["_ScaledBackward"] = weakref.WeakSet()


class Updater:
    """Stays on a parameter whose update is fused into backward. A lookup finds it there.

    Attributes:
        anchor: A leaf that stands in the graph for the parameter, which gets no gradient.
        handle: Names it to an operator.
        successors: Optimizers that were given the parameter later. They take over once the user drops this one.
        abandoned: The optimizer, once the user has dropped it. With no successor it goes on working.
    """

    def __init__(self, optimizer: Optimizer, param: Tensor) -> None:
        self.param, self.handle = param, next(_HANDLES)
        self.anchor = torch.zeros((), device=param.device, requires_grad=True)
        self.successors: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.abandoned: Optimizer | None = None
        self._optimizer = weakref.ref(optimizer)
        self._optimizer_id = id(optimizer)
        _UPDATERS[self.handle] = self

    @property
    def optimizer(self) -> Any:
        return self.abandoned or self._optimizer()

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()  # A saved parameter keeps its attributes, and must still load with `weights_only`.


def _attached(param: Tensor) -> Updater | None:
    updater = getattr(param, _ATTRIBUTE, None)
    return updater if isinstance(updater, Updater) else None


def updater_of(param: Tensor) -> Updater | None:
    return _attached(param) if param.requires_grad else None


def update_in_backward(handle: int, gradient: RowGradient) -> None:
    if (updater := _UPDATERS.get(handle)) is None or _attached(updater.param) is not updater:
        raise RuntimeError("a table's in_backward optimizer was replaced between the lookup and its backward")
    updater.optimizer._update_in_backward(updater.param, gradient)


def attach(optimizer: Optimizer, param: Tensor) -> None:
    _observe_torch()
    vars(param)[_ATTRIBUTE] = Updater(optimizer, param)


def release(param: Tensor) -> None:
    """The parameter gets gradients again."""
    vars(param).pop(_ATTRIBUTE, None)


def abandon(optimizer: Optimizer) -> None:
    """Called as the user's last reference to the optimizer goes."""
    for param in (param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]):
        if (updater := _attached(param)) is not None and updater._optimizer_id == id(optimizer):
            updater.abandoned = optimizer
            if updater.successors:
                release(param)


def _note_new_group(optimizer: Optimizer) -> None:
    """A group of nothing but tables is meant for them. One of a whole model's parameters may hold them by the way."""
    params = optimizer.param_groups[-1]["params"]
    updaters = [updater for updater in map(_attached, params) if updater is not None]
    for updater in updaters:
        updater.successors.add(optimizer)
        if updater.abandoned is not None or len(updaters) == len(params):
            release(updater.param)
    if any(map(_attached, params)):
        gc.collect()  # The old optimizer may be dropped already, and only caught in a cycle.


class _ScaledBackward:
    """Only the running backward pass holds it, as a callback, so it is gone even if that pass fails."""

    def __init__(self, scaler: GradScaler) -> None:
        self.scaler = scaler

    def __call__(self) -> None:
        _SCALED_BACKWARDS.discard(self)


def _enter_scaled_backward(scaler: GradScaler, _gradient: Tensor) -> None:
    backward = _ScaledBackward(scaler)
    _SCALED_BACKWARDS.add(backward)
    torch.autograd.Variable._execution_engine.queue_callback(backward)


def scaler_of_this_backward() -> GradScaler | None:
    return next((backward.scaler for backward in _SCALED_BACKWARDS), None)


@functools.cache
def _observe_torch() -> None:
    add_param_group, scale = Optimizer.add_param_group, GradScaler.scale

    @functools.wraps(add_param_group)
    def add_and_note(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        if not torch.compiler.is_compiling() and _UPDATERS:
            _note_new_group(optimizer)

    @functools.wraps(scale)
    def scale_and_note(scaler: GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if not torch.compiler.is_compiling() and _UPDATERS and scaler.is_enabled():
            for loss in scaled if isinstance(scaled, list | tuple) else (scaled,):
                if isinstance(loss, Tensor) and loss.requires_grad:
                    loss.register_hook(functools.partial(_enter_scaled_backward, scaler))
        return scaled

    Optimizer.add_param_group, GradScaler.scale = add_and_note, scale_and_note  # type: ignore[method-assign, assignment]
