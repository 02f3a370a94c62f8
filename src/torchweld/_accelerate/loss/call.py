"""One call of a model with labels: defers its logits, and takes their stand-ins out of what it returns."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._accelerate.loss.deferred import Deferred, Outcome, alias
from torchweld._accelerate.loss.head import Head, row_layers
from torchweld._accelerate.loss.labels import start_count
from torchweld._accelerate.loss.stand_in import StandIn, StandIns, saved_tensor_hooks, without_dynamo
from torchweld._accelerate.loss.traced import Traced
from torchweld._core.versions import constant_under_compile

_HOOK_ID = -1  # Torch numbers its own from 0.
_NO_CROSS_ENTROPY = "its loss is not a cross entropy of the output layer's own result"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


_THREAD = _Thread()


class Call:
    """
    Args:
        library_code: The model's forward and its loss function are those of transformers.
        traceable: If so, Dynamo can follow a `Traced` through them.
    """

    def __init__(
        self, model: Any, output: Module, head: Head, labels: Tensor, library_code: bool, traceable: bool
    ) -> None:
        self.output, self.head, self.training = output, head, model.training
        self.traceable = library_code and traceable and head.is_library_code()
        self.outcome = Outcome(start_count(labels, library_code))
        self.stand_ins: StandIns | None = None
        self.saving = None if torch.compiler.is_compiling() else (saved_tensor_hooks(),)
        self.row_layers = [] if self.outcome.count is None else row_layers(model)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        watch(self.head.products + self.row_layers)
        outer, _THREAD.call = _THREAD.call, self
        try:
            result = self._resolved(forward(*args, **kwargs))
        finally:
            _THREAD.call = outer
        self.outcome.is_over = True
        if self.stand_ins is not None:
            self.stand_ins.protect_those_kept()
        if not self.outcome.fused:
            self.outcome.give_up(_NO_CROSS_ENTROPY)
        return result

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, Traced):
            return None if self._is_left_out(value.deferred) else value.deferred.real(_NO_CROSS_ENTROPY)
        if isinstance(value, StandIn):
            return self._resolved_stand_in(value)
        if isinstance(value, dict) and any(isinstance(each, (Traced, StandIn)) for each in value.values()):
            return type(value)(**{name: self._resolved(each) for name, each in value.items()})
        return type(value)([self._resolved(each) for each in value]) if type(value) in (tuple, list) else value

    def _is_left_out(self, deferred: Deferred) -> bool:
        return self.outcome.fused and deferred.logits is not None and deferred.value is None

    @without_dynamo
    def _resolved_stand_in(self, stand_in: StandIn) -> Tensor | None:
        if not self._is_left_out(stand_in.deferred):
            return stand_in.current(_NO_CROSS_ENTROPY)
        # In eval mode with gradients on, the caller may be training or evaluating. Reading the logits computes them.
        return None if self.training else stand_in

    def defer(self, layer: Module, input: Any) -> Any:
        """The layer's input in a form that defers its product, or None to leave the layer alone."""
        makes_logits = any(layer is product for product in self.head.products)
        if not torch.compiler.is_compiling():
            is_head = makes_logits or any(layer is each for each in self.row_layers)
            return self._stand_in(layer, input, makes_logits) if is_head else None
        if not makes_logits:
            return None
        may_break = _graph_may_break()
        if self.traceable and (self.training or not may_break):
            if not self._can_defer(layer, input):
                return None
            deferred = alias(self.outcome, input)
            deferred.feeds = "logits"
            return Traced(deferred)
        if may_break:
            return self._stand_in(layer, input, makes_logits)
        self.outcome.give_up("following its loss code or its hooks takes a graph break, which fullgraph=True forbids")
        return None

    def _can_defer(self, layer: Module, input: Any) -> bool:
        tensors = [param for param in layer._parameters.values() if param is not None] + [input]
        for tensor in tensors:
            if type(tensor) not in (Tensor, torch.nn.Parameter, StandIn):
                self.outcome.give_up(f"its output layer works on a {type(tensor).__name__}, not on plain tensors")
                return False
        return torch.is_grad_enabled() and input.is_floating_point() and not input.is_nested and not input.is_meta

    @without_dynamo
    def _stand_in(self, layer: Module, input: Any, makes_logits: bool) -> StandIn | None:
        if self.saving is not None and self.saving != (saved_tensor_hooks(),):
            self.outcome.give_up("its output layer runs inside a checkpoint")
            return None
        if not self._can_defer(layer, input):
            return None
        if isinstance(input, StandIn) and (input.deferred.logits is not None or input.deferred.value is not None):
            input = input.current("its logits go through another linear layer")
        deferred = alias(self.outcome, input.deferred if isinstance(input, StandIn) else input)
        deferred.feeds = "logits" if makes_logits else "rows"
        deferred.copies_weights = makes_logits and not self.head.keeps_weights()
        self.stand_ins = self.stand_ins or StandIns()
        return self.stand_ins(deferred, (input,))


@constant_under_compile
def _graph_may_break() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().one_graph


def is_running(output: Module) -> bool:
    """Whether this thread is already inside a call that defers this output layer."""
    return _THREAD.call is not None and _THREAD.call.output is output


def _defer_product(layer: Module, args: tuple[Any, ...]) -> tuple[Any] | None:
    """Saved models name this hook."""
    call = _THREAD.call
    input = None if call is None or len(args) != 1 else call.defer(layer, args[0])
    return None if input is None else (input,)


def watch(layers: list[Any]) -> None:
    """The hook stays on, and acts only for a thread that is in a call. So threads and replicas can share the layers."""
    for layer in layers:
        if torch.compiler.is_compiling():
            _watch_at_trace_time(id(layer))
        else:
            _watch(layer)


def _watch(layer: Any) -> None:
    hooks = layer._forward_pre_hooks
    if next(reversed(hooks), None) != _HOOK_ID:  # It comes last, since other hooks may replace the input.
        hooks[_HOOK_ID] = _defer_product
        hooks.move_to_end(_HOOK_ID)


@constant_under_compile
def _watch_at_trace_time(address: int) -> None:
    """Dynamo cannot trace the adding of a hook, and in torch 2.11 it passes no module to a function that it calls."""
    _watch(ctypes.cast(address, ctypes.py_object).value)


def unwatch(layer: Module) -> None:
    layer._forward_pre_hooks.pop(_HOOK_ID, None)
