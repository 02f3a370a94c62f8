"""Decides, for each call of a captured step, whether to replay a graph, capture one or run the function."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._capture import trees, watching
from torchweld._capture.device import Gpu
from torchweld._capture.reach import Reach
from torchweld._capture.recording import Recording, Shared, WarmUp, versions_of

_MOST_STATES = 6  # Graphs for one shape of batch: with and without gradients, training and evaluating, and so on.
_MOST_CHANGES = 6  # With this many changes of state not yet paid for by replays, capturing pauses.
_REPLAYS_PER_CHANGE = 8
_PAUSE = 32


@dataclasses.dataclass
class _Shape:
    """All that is kept for one shape of batch. The lists have the latest first."""

    inputs: list[Tensor] = dataclasses.field(default_factory=list)
    recordings: list[Recording] = dataclasses.field(default_factory=list)
    warm_ups: list[WarmUp] = dataclasses.field(default_factory=list)
    changes: float = 0.0
    paused_calls: float = 0
    failed_captures: int = 0


def _describe(value: Any) -> Any:
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else (type(value), value)


def _bring_match_forward(candidates: list[Any]) -> str | None:
    """Moves the graph or warm-up that fits the present state to the front. If none does, it says what has changed."""
    cause = ""
    for index, candidate in enumerate(candidates):
        if (mismatch := candidate.mismatch()) is None:
            candidates.insert(0, candidates.pop(index))
            return None
        cause = cause or mismatch
    return cause


class CapturedStep:
    """Wraps a function that takes one whole training step, and replays it with no Python between its kernels.

    Every call takes exactly one step. For each shape of batch, the first `warmup` calls run eagerly and the next one is
    captured. Before each replay, the modules, optimizers and variables that the function reaches are checked, and after
    a change it warms up and is captured again. A function that a graph cannot stand for runs eagerly, with a warning.
    It must not sync with the host. It returns detached copies of its tensors. Without a GPU it just runs.

    Args:
        step: Takes tensors, on any device, and hashable constants; also in lists, tuples, mappings and dataclasses.
        warmup: How many calls run eagerly, for each shape of batch, before the capture.
        max_graphs: How many shapes of batch get graphs. One more is an error.
    """

    _torchweld_opaque = True  # A step that reaches its own wrapper does not depend on the wrapper's state.

    def __init__(self, step: Callable[..., Any], *, warmup: int = 2, max_graphs: int = 8) -> None:
        if warmup < 1 or max_graphs < 1:
            raise ValueError(f"warmup and max_graphs must be at least 1, got {warmup} and {max_graphs}")
        self.__setstate__({"_step": step, "_warmup": warmup, "_max_graphs": max_graphs})

    def __getstate__(self) -> dict[str, Any]:
        return {"_step": self._step, "_warmup": self._warmup, "_max_graphs": self._max_graphs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._step, self._warmup, self._max_graphs = state["_step"], state["_warmup"], state["_max_graphs"]
        gpu = Gpu()
        self._shared = Shared(gpu, Reach(self._step, gpu.type))
        self._shapes: dict[Any, _Shape] = {}
        self._device: int | None = None
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = trees.leaves((args, kwargs))
        tensors = [value for value in values if isinstance(value, Tensor)]
        shape, gpu = self._shape_of((args, kwargs), values), self._shared.gpu
        if not gpu.is_available():
            return trees.map_tensors(Tensor.detach, self._step(*args, **kwargs))

        def step_on(inputs: list[Tensor]) -> Any:
            remaining = iter(inputs)
            own_args, own_kwargs = trees.map_tensors(lambda _: next(remaining), (args, kwargs))
            return self._step(*own_args, **own_kwargs)

        with gpu.selected(tensors) as device:
            if device != self._device:
                self._forget_graphs()
                self._device = device
            if (cause := _bring_match_forward(shape.recordings)) is None:
                shape.changes = max(shape.changes - 1 / _REPLAYS_PER_CHANGE, 0)
                self._load(shape, tensors)
                return self._replay(shape, shape.recordings[0], tensors, is_first=False)
            constants = [value for value in values if not isinstance(value, Tensor)]
            return self._call_without_graph(shape, step_on, tensors, constants, cause)

    def _shape_of(self, arguments: Any, values: list[Any]) -> _Shape:
        if any(isinstance(value, Tensor) and value.requires_grad for value in values):
            raise ValueError("a captured step's arguments must not require gradients: they are copied into the graph")
        try:
            shape = self._shapes.get(key := trees.describe(arguments, _describe))
        except TypeError:
            kinds = sorted({type(value).__name__ for value in values if not isinstance(value, Tensor)})
            raise TypeError(
                f"a captured step takes tensors and hashable constants in plain containers, got {kinds}"
            ) from None
        if shape is None:
            if len(self._shapes) == self._max_graphs:
                described = [_describe(value) if isinstance(value, Tensor) else value for value in values]
                raise RuntimeError(
                    f"this batch, {described}, would need graph number {self._max_graphs + 1}. "
                    "Pad batches to fewer shapes, pass changing numbers as tensors, or raise max_graphs."
                )
            shape = self._shapes[key] = _Shape()
        return shape

    def _call_without_graph(
        self,
        shape: _Shape,
        step_on: Callable[[list[Tensor]], Any],
        tensors: list[Tensor],
        constants: list[Any],
        cause: str,
    ) -> Any:
        if shape.paused_calls:
            shape.paused_calls -= 1
            return self._run_eagerly(step_on, tensors)
        mismatch = _bring_match_forward(shape.warm_ups)
        warm_up = shape.warm_ups.pop(0) if mismatch is None else None
        self._drop_obsolete()
        if warm_up is not None and warm_up.calls >= self._warmup:
            return self._capture(shape, warm_up, step_on, tensors, constants)
        if warm_up is None and (mismatch or cause):
            self._count_change(shape, mismatch or cause)
        steps = watching.Steps()
        modules = self._shared.walk(steps, constants).modules
        with watching.detaching_leftovers(modules), watching.rehearsing_capture(), steps.watching():
            result = self._run_eagerly(step_on, tensors)
        latest = WarmUp(self._shared, steps, constants, calls=1 + (0 if warm_up is None else warm_up.calls))
        shape.warm_ups = [latest, *shape.warm_ups][:_MOST_STATES]
        return result

    def _count_change(self, shape: _Shape, label: str) -> None:
        shape.changes += 1
        if shape.changes >= _MOST_CHANGES:
            shape.changes, shape.paused_calls = _MOST_CHANGES - 2, _PAUSE
            self._warn(
                "changes",
                f"runs eagerly while {label.rstrip('.')} keeps changing, since each change needs a new graph. Keep a "
                "changing number in a GPU tensor and fill that in place. Torch's optimizers take such a tensor as lr, "
                "and torchweld's follow plain numbers too.",
            )

    def _run_eagerly(self, step_on: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
        gpu = self._shared.gpu
        inputs = [torch.empty_like(tensor, device=gpu.type).copy_(tensor) for tensor in tensors]
        versions = versions_of(inputs)
        result = gpu.run(lambda: trees.map_tensors(Tensor.detach, step_on(inputs)))
        for tensor, own, old, new in zip(tensors, inputs, versions, versions_of(inputs), strict=True):
            if old != new:
                tensor.copy_(own)
        return trees.map_tensors(Tensor.clone, result)

    def _capture(
        self,
        shape: _Shape,
        warm_up: WarmUp,
        step_on: Callable[[list[Tensor]], Any],
        tensors: list[Tensor],
        constants: list[Any],
    ) -> Any:
        self._load(shape, tensors)
        sibling = next((recording.graph for other in self._shapes.values() for recording in other.recordings), None)
        try:
            step = functools.partial(step_on, shape.inputs)
            recording = Recording(self._shared, step, warm_up, shape.inputs, constants, sibling)
        except BaseException:
            self._forget_graphs()
            raise
        result = self._replay(shape, recording, tensors, is_first=True)
        if recording.obstacle is None:
            shape.recordings = [recording, *shape.recordings][:_MOST_STATES]
            shape.failed_captures = 0
            if recording.tally is not None:
                self._warn("tally", f"changes {recording.tally}, which its replays will not. Do that outside the step.")
            return result
        self._forget_graphs()  # The step may have left tensors in the pool, which the other graphs would overwrite.
        shape.failed_captures += 1
        if shape.failed_captures > 1:  # The first may have been lazy setup.
            shape.paused_calls = float("inf")
            self._warn("obstacle", f"runs eagerly, since a replay would not do what it does: {recording.obstacle}.")
        return result

    def _load(self, shape: _Shape, tensors: list[Tensor]) -> None:
        if not shape.inputs:
            with torch.inference_mode(False):
                shape.inputs = [torch.empty_like(tensor, device=self._shared.gpu.type) for tensor in tensors]
        for own, tensor in zip(shape.inputs, tensors, strict=True):
            own.copy_(tensor, non_blocking=tensor.is_cuda)

    @staticmethod
    def _replay(shape: _Shape, recording: Recording, tensors: list[Tensor], is_first: bool) -> Any:
        result = recording.replay(is_first)
        for index in recording.written_inputs:
            tensors[index].copy_(shape.inputs[index])
        return result

    def _drop_obsolete(self) -> None:
        for shape in self._shapes.values():
            shape.warm_ups = [warm_up for warm_up in shape.warm_ups if not warm_up.is_obsolete()]
            shape.recordings = [recording for recording in shape.recordings if not recording.is_obsolete()]
        if not any(shape.recordings for shape in self._shapes.values()):
            self._forget_graphs()

    def _forget_graphs(self) -> None:
        for shape in self._shapes.values():
            shape.recordings, shape.inputs = [], []
        self._shared.buffers.clear()

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            name = getattr(self._step, "__name__", type(self._step).__name__)
            warnings.warn(f"the captured step {name!r} {message}", RuntimeWarning, stacklevel=2)
