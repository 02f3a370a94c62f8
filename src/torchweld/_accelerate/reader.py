"""Has Dynamo read a layer's forward into one graph, and finds that graph again for a later call.

Dynamo keeps graphs, their guards and its notes on dynamic sizes with a code object. Each reader has a code object of
its own, so nothing here touches what the user's own `torch.compile` has read, or counts against its limits.
"""

import contextlib
import itertools
import random
import re
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn import Module
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

from torchweld._accelerate.hooks import hiding_idle_hooks
from torchweld._accelerate.options import Options
from torchweld._accelerate.program import Program, Unreadable
from torchweld._accelerate.rehearsal import start_triton_meanwhile
from torchweld._core.versions import constant_under_compile

MISSED: Any = object()
# In force only while a layer is read. Most of them turn on guards that Dynamo skips for speed.
_SETTINGS = {
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_fsdp_guards": False,
    "skip_nnmodule_hook_guards": True,  # A unit looks for hooks itself.
    "replay_side_effects": True,
    "specialize_float": True,  # Patterns need an epsilon or a dropout rate as a number.
    "trace_numpy": False,
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "automatic_dynamic_local_pgo": False,
    "recompile_limit": 1 << 20,  # A unit has its own limit.
    "accumulated_recompile_limit": 1 << 20,
    "error_on_recompile": False,
    "suppress_errors": False,
    "use_lazy_graph_module": False,
    "record_runtime_overhead": False,
}
_LOCK = threading.RLock()
_NUMBERS = itertools.count()
_READERS: weakref.WeakValueDictionary[Any, "Reader"] = weakref.WeakValueDictionary()


class Call:
    """One call of a layer.

    Attributes:
        function: What runs in the place of the module's `forward`, if anything.
        modes: The dispatch modes that were on.
        run: Takes the call, a program and its graph's inputs, and runs it.
    """

    __slots__ = "args", "function", "kwargs", "modes", "module", "run"

    def __init__(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], function: Any) -> None:
        self.module, self.args, self.kwargs, self.function = module, args, kwargs, function
        self.modes: Sequence[Any] = ()
        self.run: Any = None


class _Current(threading.local):
    call: Call | None = None
    is_reading = False


_CURRENT = _Current()


@constant_under_compile
def is_reading() -> bool:
    """Whether Dynamo is tracing for a reader, and not for the user's own `torch.compile`."""
    return _CURRENT.is_reading


class ReadFailed(Unreadable):
    """Trying again on a like call would only cost the time of another read."""


class _HasBeenRead(BaseException):
    """Ends the call in which a layer was read, before anything has run."""


def _forward(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], function: Any) -> Any:
    """It runs as Python only when no graph's guards hold."""
    if not torch.compiler.is_dynamo_compiling():
        return MISSED
    return module.forward(*args, **kwargs) if function is None else function(module, *args, **kwargs)


def _runner(program: Program) -> Callable[..., Any]:

    def run(*inputs: Any) -> Any:
        if (call := _CURRENT.call) is None:
            raise _HasBeenRead
        if not call.modes:
            return call.run(call, program, inputs)
        with _pushed(call.modes):
            return call.run(call, program, inputs)

    return run


@contextlib.contextmanager
def _pushed(modes: Sequence[Any]) -> Iterator[None]:
    for mode in modes:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            _pop_mode()


def _classes_in(module: Module) -> set[type]:
    return {kind for part in module.modules() for kind in type(part).__mro__} - {Module, object}


def _public(members: Any) -> dict[str, Any]:
    """Less what Python itself adds to a class as it is used."""
    return {name: id(value) for name, value in members.items() if callable(value) or not name.startswith("__")}


class Reader:
    """Serves all layers that have the same classes and parameter shapes. Dynamo's guards tell them apart further.

    Attributes:
        failures: Why earlier reads failed, so that like layers need not try.
    """

    def __init__(self, module: Module, options: Options) -> None:
        self._backend = lambda graph, inputs: _runner(Program(graph, inputs, options))
        name = f"read_{type(module).__name__}_{next(_NUMBERS)}"
        self._function = types.FunctionType(_forward.__code__.replace(co_name=name, co_qualname=name), globals())
        self._classes = [vars(kind) for kind in _classes_in(module)]
        self._members = [dict(members) for members in self._classes]
        self.failures: dict[Any, str] = {}

    @staticmethod
    def of(module: Module, options: Options) -> "Reader":
        parts = [(type(part), *(param.shape for param in part.parameters(False))) for part in module.modules()]
        reader = _READERS.get(key := (options, *parts))
        if reader is None or not reader.is_current():
            reader = _READERS[key] = Reader(module, options)
        return reader

    def is_current(self) -> bool:
        """Whether the classes are as they were. Dynamo does not always notice that a method has been replaced."""
        with contextlib.suppress(RuntimeError, ValueError):  # Comparing a tensor that has been replaced.
            if self._classes == self._members:
                return True
        if list(map(_public, self._classes)) != list(map(_public, self._members)):
            return False
        self._members = [dict(members) for members in self._classes]
        return True

    def run(self, call: Call) -> Any:
        """The layer's result, or `MISSED` if no graph fits the call."""
        if torch._C._len_torch_dispatch_stack():
            # Dynamo's guards never hold under a dispatch mode, but the mode need see only the graph's work.
            with _disable_current_modes() as modes:
                call.modes = modes[::-1]
                return self._look_up(call)
        return self._look_up(call)

    def _look_up(self, call: Call) -> Any:
        outer, _CURRENT.call = _CURRENT.call, call
        previous = set_eval_frame(False)  # Runs a graph whose guards hold, and reads nothing.
        try:
            return self._function(call.module, call.args, call.kwargs, call.function)
        finally:
            set_eval_frame(previous)
            _CURRENT.call = outer

    def read(self, call: Call) -> Any:
        """Adds a graph for the call, and returns `MISSED`. A layer with no tensor work has no graph, and just runs."""
        start_triton_meanwhile()
        from torch._dynamo import config  # Importing Dynamo takes a second.

        state = random.getstate()
        settings = {name: value for name, value in _SETTINGS.items() if hasattr(config, name)}
        outer, _CURRENT.call, _CURRENT.is_reading = _CURRENT.call, None, True
        try:
            with (
                _LOCK,
                config.patch(settings),
                _disable_current_modes(),
                hiding_idle_hooks(call.module),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                result = torch.compile(self._function, backend=self._backend, fullgraph=True)(
                    call.module, call.args, call.kwargs, call.function
                )
        except _HasBeenRead:
            random.setstate(state)
            return MISSED
        except Exception as error:  # Reading runs none of the layer's code, so nothing is lost.
            random.setstate(state)
            raise ReadFailed(_reason(error)) from error
        finally:
            _CURRENT.call, _CURRENT.is_reading = outer, False
        if result is MISSED:
            raise Unreadable("Dynamo is turned off")
        return result


def _reason(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None)
    if isinstance(inner, Unreadable):
        return str(inner)
    if inner is not None:
        return f"rewriting its graph failed ({inner!r})"
    headline = str(error).strip().partition("\n")[0].rstrip(".")[:120]
    places = re.findall(r'File "([^"]+)", line (\d+)', str(error).partition("from user code")[2])
    place = f" at {places[-1][0].rpartition('/')[2]}:{places[-1][1]}" if places else ""
    return f"Dynamo cannot read it as one graph ({headline}{place})"
