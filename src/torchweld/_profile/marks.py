"""Adds the ranges that torch's profiler lacks: modules by their paths, torchweld's ops, and graph replays."""

import contextlib
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._profiler import _RecordFunctionFast as Range
from torch.nn import Module

from torchweld._accelerate.unit import unit_of
from torchweld._core import library
from torchweld._core.backend import triton_problem
from torchweld._core.versions import uncompiled
from torchweld._profile import optimizer_traffic
from torchweld._profile.patching import wrapping
from torchweld._profile.prospects import Prospects

REPLAY = "CUDA graph replay"
# The keywords of our ranges.
MODULE, OUTPUTS, TRAFFIC = "torchweld module", "torchweld outputs", "torchweld traffic"


class Place(NamedTuple):
    """A module, or an optimizer."""

    path: str = ""
    kind: str = ""  # Its class's name.
    ours: bool = False  # It is torchweld's, or `accelerate` converted it.
    loose: bool = False  # A compiler's graph, or a bare function, in no model. It is part of whatever calls it.


def is_ours(thing: object) -> bool:
    return any(base.__module__.startswith("torchweld.") for base in type(thing).__mro__)


def _unwrapped(module: Module) -> Module | None:
    """The module inside torch.compile's wrapper."""
    return module._modules.get("_orig_mod", module)


class Marks:
    """The keywords of its ranges are indices into `places` and `traffic`."""

    def __init__(self) -> None:
        self.places: list[Place] = []
        self.traffic: list[Callable[[], int]] = []
        self.wanted, self.prospects = True, Prospects()
        self._known: dict[int, tuple[weakref.ref[Module], str, dict[str, int]]] = {}
        self._roots: dict[str, weakref.ref[Module]] = {}

    @contextlib.contextmanager
    def on_modules(self) -> Iterator[None]:
        """Not by hooks: `accelerate` unfuses a module that has one, and Dynamo warns of them and compiles them.

        `Module.__call__` defers to this attribute if it is set. Dynamo keeps `__call__` itself when it is imported.
        """

        @uncompiled(callees_too=False)
        def marked(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return module._call_impl(*args, **kwargs)
            with self._range(module, args, kwargs):
                return module._call_impl(*args, **kwargs)

        with (
            wrapping(Module, "_compiled_call_impl", lambda _: marked),
            wrapping(torch.cuda.CUDAGraph, "replay", _marked_replay),
        ):
            yield

    @contextlib.contextmanager
    def on_kernels(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(library.wrapping_launchers(_marked_launcher))
            for module, name, describe in () if triton_problem() else optimizer_traffic.launchers():
                stack.enter_context(wrapping(module, name, functools.partial(self._marked_pass, describe)))
            yield

    @uncompiled(callees_too=True)
    def _range(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.wanted:
            return contextlib.nullcontext()
        known = self._known.get(id(module))
        if known is None or known[0]() is not module:
            self._learn(module)
            known = self._known[id(module)]
        if not (place := self.places[known[2][MODULE]]).loose:
            self.prospects.note_call(module, place.path, args, kwargs)
        return Range(known[1], (), known[2])

    def _learn(self, root: Module) -> None:
        """A module that is part of none seen so far goes by its class's name, and its parts by their paths in it."""
        inner = _unwrapped(root)
        kind = type(inner).__name__
        names = itertools.chain([kind], (f"{kind}#{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in self._roots or self._roots[name]() is None)
        self._roots[name] = weakref.ref(root)
        loose = isinstance(inner, torch.fx.GraphModule) or not (root._modules or root._parameters)
        if not loose:
            self.prospects.note_model(name, root)
        for path, module in root.named_modules(prefix=name):
            path = path.replace("._orig_mod", "")
            # Torch's trace writer escapes nothing.
            label = re.sub(r"[^\w.#]", "_", path, flags=re.ASCII)
            self._known[id(module)] = weakref.ref(module), label, {MODULE: len(self.places)}
            ours = is_ours(module) or unit_of(module) is not None
            self.places.append(Place(path, type(_unwrapped(module)).__name__, ours, loose))

    def _marked_pass(self, describe: optimizer_traffic.Describe, launch: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*arguments: Any) -> Any:
            name, traffic = describe(*arguments)
            self.traffic.append(traffic)
            with Range(f"torchweld::{name}", (), {TRAFFIC: len(self.traffic) - 1}):
                return launch(*arguments)

        return marked


def _marked_launcher(name: str, launch: Callable[..., None]) -> Callable[..., None]:
    """The range's inputs are the op's arguments and then its outputs. Torch records their shapes."""
    label = f"torchweld::{name}"

    def marked(outputs: Any, *arguments: Any) -> None:
        results = (outputs,) if isinstance(outputs, Tensor) else outputs or ()
        values = [list(value) if type(value) is tuple else value for value in arguments]
        with Range(label, [*values, *results], {OUTPUTS: len(results)}):
            launch(outputs, *arguments)

    return marked


def _marked_replay(replay: Callable[..., None]) -> Callable[..., None]:
    def marked(graph: torch.cuda.CUDAGraph) -> None:
        with Range(REPLAY):
            replay(graph)

    return marked
