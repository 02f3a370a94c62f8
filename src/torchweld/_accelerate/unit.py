"""A converted module. Each call runs a rewritten graph if it can, and the module's own code if it cannot.

`Module.__call__` defers to the instance's `_compiled_call_impl`, as it does after `Module.compile`. So the module keeps
its class and its `forward`, and tools that look at those see nothing new. When the module's own code runs, its children
are called, and those that are units decide for themselves.
"""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.nn import Module

from torchweld._accelerate import checkpointing, hooks, kv_cache
from torchweld._accelerate.executor import Executor
from torchweld._accelerate.options import Options
from torchweld._accelerate.program import Program, Unreadable
from torchweld._accelerate.reader import MISSED, Call, Reader, ReadFailed
from torchweld._accelerate.routes import Routes, is_recomputing
from torchweld._core.backend import use_kernels
from torchweld._core.portable import is_recording
from torchweld._core.versions import uncompiled
from torchweld._ops.dense.fp8.api import warn_once, warn_without_fp8
from torchweld._ops.dense.fp8.copies import is_sharded

_UNIT, _CALL, _REPLICATE = "_torchweld_unit", "_compiled_call_impl", "_replicate_for_data_parallel"
_UNSCRIPTED = "__jit_ignored_attributes__"
# Lengths, batch sizes, masks, training and evaluation take about half as many.
MOST_GRAPHS = 16
_NO_KERNELS = "no kernels run"
_PLAIN_VALUES = bool, float, str, type(None)


def unit_of(module: Module) -> "Unit | None":
    unit = vars(module).get(_UNIT)
    return unit if unit is not None and vars(module).get(_CALL) is unit else None


def is_compiled_by_user(module: Module) -> bool:
    return "_orig_mod" in module._modules or (vars(module).get(_CALL) is not None and unit_of(module) is None)


def convert(module: Module, options: Options, executor: Executor | None = None) -> "Unit":
    """Pickles name this function, to convert the module again as it is loaded."""
    unit = Unit(module, options, executor)
    vars(module).update({_UNIT: unit, _CALL: unit, _REPLICATE: unit.replicate})
    vars(module)[_UNSCRIPTED] = [*getattr(type(module), _UNSCRIPTED, ()), _UNIT, _CALL, _REPLICATE, _UNSCRIPTED]
    return unit


def restore(module: Module) -> None:
    if unit_of(module) is not None:
        del vars(module)[_CALL]
    if vars(module).pop(_UNIT, None) is not None:
        del vars(module)[_REPLICATE], vars(module)[_UNSCRIPTED]


def _first_float(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    return None


def _fingerprint(module: Module) -> tuple[Any, ...]:
    """What could make one of two like layers readable and the other not."""
    parts = (vars(part).items() for part in module.modules())
    return tuple(value if type(value) in _PLAIN_VALUES else name for part in parts for name, value in part)


class Unit:
    """
    Attributes:
        executor: For a repeated layer that is to be packed or replayed.
        outcome: The program that the last call ran, or why it ran as written; None before the first call.
        notes: What the executor said of the last call.
    """

    def __init__(self, module: Module, options: Options, executor: Executor | None) -> None:
        self._module, self.options, self.executor = weakref.ref(module), options, executor
        if executor is not None:
            executor.layers.add(module)
        self.notes: dict[str, str] = {}
        self._reader: Reader | None = None
        self._routes = Routes()
        self._programs: set[Program] = set()
        self._failures: dict[Any, str] = {}
        self._cache_indices: set[int] | None = None
        self.outcome: Program | str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._module()
        return (type(None), ()) if module is None else (convert, (module, self.options, self.executor))

    def replicate(self) -> Module:
        """DataParallel's copies share the module's attributes, so they would call the module itself."""
        module: Any = self._module()
        replica = type(module)._replicate_for_data_parallel(module)
        restore(replica)
        self.outcome = "DataParallel runs copies of it"
        return replica

    @uncompiled(callees_too=False)  # All units would share one limit on recompiles.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        # The user's own torch.compile gets the model's own code.
        if torch.compiler.is_dynamo_compiling() or eval_frame.get_eval_frame_callback():
            return module._call_impl(*args, **kwargs)
        observer = type(module)._compiled_call_impl  # The profiler's.
        if observer is None and not hooks.has_hooks(module):
            return self._forward(module, args, kwargs)
        call = module._call_impl if observer is None else functools.partial(observer, module)
        if "forward" in vars(module):
            self.outcome = "it has both hooks and a forward that something else has replaced"
            return call(*args, **kwargs)
        # Torch runs the hooks around whatever `forward` is when the call starts.
        vars(module)["forward"] = self._forward_between_hooks
        try:
            return call(*args, **kwargs)
        finally:
            self._put_forward_back(module)

    def _put_forward_back(self, module: Module) -> None:
        if getattr(vars(module).get("forward"), "__self__", None) is self:
            vars(module).pop("forward", None)

    def _forward_between_hooks(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        self._put_forward_back(module)
        return self._forward(module, args, kwargs)

    def _forward(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], function: Any = None) -> Any:
        """A `function` takes the module first, and stands in the place of its `forward`."""
        if function is None and checkpointing.checkpoints_itself(module):
            return checkpointing.forward_around(module, self._forward, args, kwargs)
        recomputing = is_recomputing()
        recalled, reason = self._routes.recall() if recomputing else (False, None)
        if not recalled:
            reason = self._obstacle(module, args, kwargs)
        is_lasting = False
        if reason is None:
            try:
                return self._run(Call(module, args, kwargs, function), recomputing)
            except Unreadable as error:
                reason, is_lasting = str(error), isinstance(error, ReadFailed)
                self._check_masks_may_differ(module, reason, recalled)
        if not recomputing:
            self._routes.record(reason)
            self.outcome = reason
            if self.options.fp8 and reason.startswith(_NO_KERNELS):
                warn_once("torchweld runs without FP8 where it runs no kernels, as on a CPU")
            if self.executor is not None:
                self.executor.runs_as_written(reason, reason.startswith(_NO_KERNELS))
        result = module.forward(*args, **kwargs) if function is None else function(module, *args, **kwargs)
        if is_lasting:  # Only now, since a call with bad arguments says nothing about the layer.
            self._remember(module, args, kwargs, reason)
        return result

    def _obstacle(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        input = _first_float(args, kwargs)
        if input is None:
            input = next(module.parameters(), None)
        if input is None or (type(input) is not Tensor and type(input) is not torch.nn.Parameter) or input.is_nested:
            return "it was not given a plain tensor"
        if is_recording() or torch._C._are_functorch_transforms_active():
            return "it was being traced or transformed"
        if torch.autograd.forward_ad._current_level >= 0:
            return "forward-mode differentiation was on"
        if not use_kernels(input):
            return f"{_NO_KERNELS} on its {str(input.dtype).removeprefix('torch.')} tensors on {input.device.type}"
        if hooks.all_calls_are_observed():
            return "there is a hook on all modules"
        if module._modules and (path := hooks.hooked_part(module)):
            return f"its {path} has a hook"
        return self._failures.get(_signature(module, args, kwargs)) if self._failures else None

    def _run(self, call: Call, recomputing: bool) -> Any:
        caches = self._replace_caches(call)
        call.run = self._execute if recomputing else self._run_forward
        reader = self._reader
        result = reader.run(call) if reader is not None and reader.is_current() else MISSED
        if result is MISSED:
            result = self._read_and_run(call, recomputing)
        for stand_in, cache in caches:
            kv_cache.commit(stand_in, cache)
        return result

    def _run_forward(self, call: Call, program: Program, inputs: Sequence[Any]) -> Any:
        self._routes.record(None)
        if program is not self.outcome:
            self.outcome = program
            self._programs.add(program)
        self.notes = {}
        return self._execute(call, program, inputs)

    def _execute(self, call: Call, program: Program, inputs: Sequence[Any]) -> Any:
        if self.executor is None:
            return program(*inputs)
        return self.executor.run(call, self._reader, program, inputs, self.notes)

    def _replace_caches(self, call: Call) -> list[tuple[Any, Any]]:
        caches = [value for value in (*call.args, *call.kwargs.values()) if kv_cache.is_cache(value)]
        if not caches:
            return []
        if self._cache_indices is None:
            self._cache_indices = kv_cache.layer_indices(call.module)
        stand_ins = {id(cache): kv_cache.stand_in_for(cache, self._cache_indices) for cache in caches}
        call.args = tuple(stand_ins.get(id(value), value) for value in call.args)
        call.kwargs = {name: stand_ins.get(id(value), value) for name, value in call.kwargs.items()}
        return [(stand_ins.pop(id(cache)), cache) for cache in caches if id(cache) in stand_ins]

    def _read_and_run(self, call: Call, recomputing: bool) -> Any:
        module, known = call.module, self._reader
        if self.options.fp8 and (param := next(module.parameters(), None)) is not None:
            warn_without_fp8(param.device)
        options = dataclasses.replace(self.options, is_sharded=self.options.fp8 and is_sharded(module))
        reader = self._reader = Reader.of(module, options)
        if reader is not known and (result := reader.run(call)) is not MISSED:
            return result
        if reason := reader.failures.get((_signature(module, call.args, call.kwargs), _fingerprint(module))):
            raise ReadFailed(reason)
        if any(map(is_compiled_by_user, module.modules())):
            raise ReadFailed("it holds a module that is under torch.compile")
        if len(self._programs) >= MOST_GRAPHS and not recomputing:
            reason = f"it has been read {MOST_GRAPHS} times, so something that it uses keeps changing"
            _say_once(reason)
            raise Unreadable(reason)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            reason = "it cannot be read while a CUDA graph is being captured"
            _say_once(reason)
            raise Unreadable(reason)
        result = reader.read(call)
        if result is MISSED and (result := reader.run(call)) is MISSED:
            raise ReadFailed("what Dynamo read does not hold for the same call again")
        return result

    def _remember(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> None:
        signature = _signature(module, args, kwargs)
        self._failures[signature] = reason
        if self._reader is not None:
            self._reader.failures[signature, _fingerprint(module)] = reason
        _say_once(reason)

    def _check_masks_may_differ(self, module: Module, reason: str, recalled: bool) -> None:
        if recalled and any(program.draws_masks for program in self._programs):
            raise RuntimeError(
                f"{type(module).__name__} ran on torchweld's kernels in forward, but cannot in its recomputation: "
                f"{reason}. Its dropout masks would differ. Call torchweld.decelerate on that module."
            )


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(f"torchweld runs a layer as it is written, and fuses only inside it: {reason}", stacklevel=1)


def _signature(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The calls for which a failed read stands. Grad mode is left out, so that a recomputation goes the same way."""
    values = (value if type(value) is bool else type(value).__name__ for value in (*args, *kwargs.values()))
    return module.training, *kwargs, *values
