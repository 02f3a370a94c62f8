"""Turns the fused loss on and off for a model, and says whether it runs."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.loss.call import Call, is_running, unwatch, watch
from torchweld._accelerate.loss.head import Head, is_from_library
from torchweld._core.portable import is_recording
from torchweld._core.versions import constant_under_compile

KIND = "output layer + loss"
_STATE = "_torchweld_loss"
_NO_LABELS = "it was called in training with no labels, so its loss is taken outside it"


class _State:
    """What a model's last training call did. DataParallel's replicas share it, and saved models name it."""

    def __init__(self, model: Module) -> None:
        kind: Any = type(model)
        kind = getattr(kind, "_torchweld_unfused", kind)
        names = list(inspect.signature(kind.forward).parameters)[1:]
        self.labels_at = names.index("labels")
        loss_function = getattr(getattr(kind, "loss_function", None), "fget", None)
        self.library_code = is_from_library(kind.forward) and bool(loss_function) and is_from_library(loss_function)
        # Dynamo calls a CrossEntropyLoss that a forward makes without looking for `__torch_function__`.
        used = getattr(getattr(inspect.unwrap(kind.forward), "__code__", None), "co_names", ())
        self.traceable = "loss_function" in used and "CrossEntropyLoss" not in used
        self.has_run = self.has_fused = False
        self.reason: str | None = None
        self.warned: tuple[str, ...] = ()

    def record(self, reason: str | None) -> None:
        self.has_run, self.reason = True, reason
        if reason is None:
            self.has_fused = True
        elif reason != _NO_LABELS or not self.has_fused:  # A step may well add a call of its own with no labels.
            self.warn(reason)

    def warn(self, reason: str) -> None:
        if reason not in self.warned:
            self.warned = (*self.warned, reason)
            _warn(reason)


@constant_under_compile
def _warn(reason: str) -> None:
    warnings.warn(f"torchweld did not fuse the loss: {reason}", stacklevel=2)


@constant_under_compile
def _is_transformed() -> bool:
    """Export, tracers and torch.func get the model's own code."""
    return is_recording() or torch._C._are_functorch_transforms_active()


def _run(model: Any, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], skip: int = 0) -> Any:
    """Calls `forward`, whose first `skip` arguments are not the model's inputs."""
    state = getattr(model, _STATE, None)
    if state is None or not torch.is_grad_enabled() or _is_transformed():
        return forward(*args, **kwargs)
    output = model.get_output_embeddings()
    if output is None or is_running(output):
        return forward(*args, **kwargs)
    labels = kwargs.get("labels", args[skip + state.labels_at] if skip + state.labels_at < len(args) else None)
    if not isinstance(labels, Tensor) or labels.is_meta:
        result = forward(*args, **kwargs)
        if model.training and labels is None:
            state.record(_NO_LABELS)
        return result
    head = Head(model, output)
    if head.problem is not None:
        state.record(head.problem)
        return forward(*args, **kwargs)
    shifted = kwargs.get("shift_labels")
    library_code = state.library_code and getattr(model, "_loss_function", None) is None
    call = Call(model, output, head, shifted if isinstance(shifted, Tensor) else labels, library_code, state.traceable)
    result = call.run(forward, args, kwargs)
    state.record(call.outcome.reason)
    return result


@functools.cache
def _subclass(base: Any) -> type:
    """The forward is the class's, since PEFT calls it past any hook and DataParallel copies an instance's attributes.

    It takes the name of its base, because libraries find models by name and write that name into checkpoints.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return _run(args[0], base.forward, args, kwargs, skip=1)

    # With `__wrapped__`, Hugging Face Accelerate would take this forward off along with its own.
    forward.__signature__ = inspect.signature(base.forward)  # type: ignore[attr-defined]
    forward.__doc__ = base.forward.__doc__

    def reduce(self: Module, protocol: int) -> Any:
        if type(self) is not _subclass(base):
            return base.__reduce_ex__(self, protocol)
        return _blank, (base,), self.__getstate__()

    identity = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members = {"forward": forward, "__reduce_ex__": reduce, "_torchweld_unfused": base}
    return type(base)(base.__name__, (base,), identity | members)


def _blank(base: type) -> Any:
    """Saved models name this function."""
    return object.__new__(_subclass(base))


def _around(model: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _run(model, forward, args, kwargs)


def _rebind(model: Module, old: Any, new: Any) -> None:
    """Wrappers such as dispatch hooks keep the forward that they found as an attribute."""
    for name, value in vars(model).items():
        if isinstance(value, types.MethodType) and value.__self__ is model and value.__func__ is old.forward:
            vars(model)[name] = types.MethodType(new.forward, model)


def _is_language_model(module: Any) -> bool:
    kind = type(module)
    if not hasattr(kind, "get_output_embeddings") or "labels" not in inspect.signature(kind.forward).parameters:
        return False
    return isinstance(module.get_output_embeddings(), Module)


def _attach(model: Any) -> None:
    kind: Any = type(model)
    setattr(model, _STATE, _State(model))
    if not hasattr(kind, "_torchweld_unfused"):
        model.__class__ = _subclass(kind)
        _rebind(model, kind, type(model))
    # A forward on the instance may never reach the class's. A dispatch hook's does, and should not see the stand-ins.
    hooked = getattr(vars(model).get("_old_forward"), "__func__", None) is type(model).forward
    if "forward" in vars(model) and not hooked:
        model.forward = functools.update_wrapper(functools.partial(_around, model, model.forward), model.forward)
        if "_original_forward" in vars(model):  # Hugging Face Accelerate unwraps to a function, and binds that.
            model.forward.__signature__ = inspect.signature(model.forward)
            model.forward.__wrapped__ = getattr(model._original_forward, "__func__", model._original_forward)
        else:
            getattr(model, _STATE).library_code = False
    head = Head(model, model.get_output_embeddings())
    watch(head.products)
    if head.problem is not None:
        getattr(model, _STATE).warn(head.problem)


def attach(model: Module) -> None:
    """Fuses the loss of each Hugging Face language model in `model`, or warns. It runs nothing; twice is harmless."""
    found = [module for module in model.modules() if _is_language_model(module)]
    if not found:
        _warn("it is not a Hugging Face language model that takes labels")
    for module in found:
        if _STATE not in vars(module):
            _attach(module)


def would_fuse(model: Module) -> bool:
    """Whether `attach` would find a loss that it has not been given yet, and an output layer that it can take."""
    found: list[Any] = [
        module for module in model.modules() if _is_language_model(module) and _STATE not in vars(module)
    ]
    return any(Head(module, module.get_output_embeddings()).problem is None for module in found)


def detach(model: Module) -> None:
    """Undoes `attach`. Where FSDP2 has since put a class over ours, ours stays and does nothing."""
    for module in model.modules():
        unwatch(module)
        if vars(module).pop(_STATE, None) is None:
            continue
        forward = vars(module).get("forward")
        if isinstance(forward, functools.partial) and forward.func is _around:
            module.forward = forward.args[1]
        if (base := vars(kind := type(module)).get("_torchweld_unfused")) is not None:
            module.__class__ = base
            _rebind(module, kind, base)


def status(model: Module) -> dict[str, str | None]:
    """For each attached module's name, None if its loss is fused, and otherwise why it is not.

    That is of its last call with gradients on, other than one in eval mode with no labels. Before any, it is what to
    expect from the model's layers.
    """
    return {name: _reason(module) for name, module in model.named_modules() if _STATE in vars(module)}


def _reason(model: Any) -> str | None:
    state, output = vars(model)[_STATE], model.get_output_embeddings()
    if output is None:
        return "it has no output layer"
    return state.reason if state.has_run else Head(model, output).problem
