"""One graph, with the state that it was captured in and the effects that the step has on Python's objects."""

import dataclasses
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._capture import trees, watching
from torchweld._capture.device import Gpu, Graph
from torchweld._capture.gradients import Buffers, Gradients
from torchweld._capture.memory import HeldMemory, MemoryUse
from torchweld._capture.reach import Reach, Walk
from torchweld._capture.snapshot import Change, Place, Snapshot, outline

_DRAWS = "it draws random numbers on the CPU"
_MODES = "autocast, grad mode or a backend's flag"


@dataclasses.dataclass
class Shared:
    """What all the graphs of one captured step have in common."""

    gpu: Gpu
    reach: Reach
    buffers: Buffers = dataclasses.field(default_factory=dict)
    outputs: set[tuple[int, Any]] = dataclasses.field(default_factory=set)  # Places where a graph leaves new tensors.
    # Parameters whose modules have been looked for, by id.
    searched: weakref.WeakValueDictionary[int, Tensor] = dataclasses.field(default_factory=weakref.WeakValueDictionary)

    def walk(self, steps: watching.Steps, constants: list[Any]) -> Walk:
        walk = self.reach.walk(list(steps.optimizers.values()), constants)
        walk.watchlist.containers += watching.global_hooks()
        return walk


def _is_alike(change: Change) -> bool:
    return change.place is not None and outline(change.old) == outline(change.new)


def _is_final(change: Change) -> bool:
    """Whether the old state is gone for good. Flags and numbers may change back; memory will not."""
    return change.place is None or bool(trees.tensors_in(change.old))


def versions_of(tensors: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _collected(walk: Walk) -> set[tuple[str, int]]:
    """The tensors in the lists that the step only adds to."""
    return {(place.label, id(tensor)) for place in walk.tallies.places for tensor in trees.tensors_in(place.reader()())}


def _host_effects(shared: Shared, walk: Walk, use: MemoryUse, steps: watching.Steps) -> Iterator[str]:
    """What the step has done on the host during its capture, and a replay would leave undone."""
    numbers = steps.numbers.items()
    if steps.retuned or any(optimizer._settings.differs(optimizer.param_groups, of) for optimizer, of in numbers):
        yield "it changes an optimizer's hyperparameters"
    if use.drew_on_host:
        yield _DRAWS
    if "manual_seed" in shared.reach.user_names.every:
        yield "it calls manual_seed"
    if use.wrote_on_host():
        yield "it changes a CPU tensor"
    yield from (f"it takes items from {label}" for label in walk.iterators)


class WarmUp:
    """The state in which some eager calls have run. A capture is safe once that state comes again."""

    def __init__(self, shared: Shared, steps: watching.Steps, constants: list[Any], calls: int) -> None:
        self.steps, self.calls = steps, calls
        self._device_type, self._modes = shared.gpu.type, watching.modes(shared.gpu.type)
        self._snapshot = Snapshot(shared.walk(steps, constants).watchlist)

    def mismatch(self) -> str | None:
        if watching.modes(self._device_type) != self._modes:
            return _MODES
        return next((change.label for change in self._snapshot.changes() if not _is_alike(change)), None)

    def is_obsolete(self) -> bool:
        if watching.modes(self._device_type) != self._modes:
            return False
        return any(_is_final(change) for change in self._snapshot.changes() if not _is_alike(change))


class Recording:
    """Captures a step. `replay` must follow once, to take that step.

    Attributes:
        obstacle: Why a second replay would differ from a call of the function; None if it would not.
        tally: The label of a counter or a list that the step adds to and replays leave alone, if there is one.
    """

    def __init__(
        self, shared: Shared, step: Callable[[], Any], warm_up: WarmUp, inputs: list[Tensor], constants: list[Any],
        sibling: Graph | None,
    ) -> None:  # fmt: skip
        self._shared, self._modes = shared, watching.modes(shared.gpu.type)
        watching.refresh_numbers(warm_up.steps.numbers)
        walk = shared.walk(warm_up.steps, constants)
        before, tallies = Snapshot(walk.watchlist), Snapshot(walk.tallies)
        self._gradients = Gradients(before.trainable, shared.buffers, before.tensors)
        use = MemoryUse(shared.gpu.type)
        steps = watching.Steps(use.note)
        tensors = before.tensors + inputs
        versions, random_state, collected = versions_of(tensors), watching.host_random_state(), _collected(walk)

        self._capture(step, use, steps, before, sibling)

        self._numbers = steps.numbers
        written = {id(t): t for t, old, new in zip(tensors, versions, versions_of(tensors), strict=True) if old != new}
        self._written = list(written.values())
        self.written_inputs = [index for index, tensor in enumerate(inputs) if id(tensor) in written]
        self._outputs: list[tuple[Place, Any]] = []
        obstacles = [self._adopt(change, before, use) for change in before.changes()]
        self.tally = next((change.label for change in tallies.changes()), None)
        obstacles += [f"it collects tensors in {label}" for label, _ in _collected(walk) - collected]
        obstacles += _host_effects(shared, walk, use, steps)
        if random_state != watching.host_random_state():
            obstacles.append(_DRAWS)
        storages = use.storages(self.graph.pool_test())
        if any(storage is None for storage in storages):
            obstacles.append("it replaces a tensor that it reads")
        if self._find_more_roots(use, walk) or steps.optimizers.keys() - warm_up.steps.optimizers.keys():
            obstacles.append("it reaches other modules or optimizers on each call")
        self.obstacle = next(filter(None, obstacles), None)

        self._snapshot = before
        host_tensors = [(tensor, "that it reads") for tensor in use.host_tensors()]
        self._host_tensors = Snapshot(Walk(shared.reach, host_tensors, set()).watchlist)
        held = [storage for storage in storages if storage is not None]
        self._memory = HeldMemory(held, tensors + self._gradients.tensors())

    def _capture(
        self, step: Callable[[], Any], use: MemoryUse, steps: watching.Steps, before: Snapshot, sibling: Graph | None
    ) -> None:
        def run() -> None:
            with steps.watching(), use:
                self._result = trees.map_tensors(Tensor.detach, step())
            self._gradients.finish_capture(self._shared.buffers, sibling is None, use.includes)

        grads = [param.grad for param in before.trainable]
        torch.clear_autocast_cache()  # Casts that an enclosing autocast has kept would be read on every replay.
        try:
            self.graph = self._shared.gpu.capture(run, sibling)
        except BaseException:
            # No kernel has run, so the new tensors hold nothing.
            for param, grad in zip(before.trainable, grads, strict=True):
                param.grad = grad
            for change in before.changes():
                if change.place is not None and trees.tensors_in(change.new):
                    change.place.write(change.old)
            raise
        finally:
            torch.clear_autocast_cache()

    def _adopt(self, change: Change, before: Snapshot, use: MemoryUse) -> str | None:
        """Arranges for replays to make a change that the step made. If they cannot, it says why."""
        old, new = trees.tensors_in(change.old), trees.tensors_in(change.new)
        if change.place is None or not (old or new or _is_alike(change)):
            return f"it changes {change.label}"
        is_moved = not set(map(id, before.tensors)).isdisjoint(id(tensor) for tensor in new if not tensor.requires_grad)
        if is_moved or any(map(use.includes, old)) or any(tensor.requires_grad and tensor.is_leaf for tensor in new):
            return f"it reads {change.label} and assigns another tensor to it (copy_ would keep the tensor)"
        before.tolerate(change)
        if old or new:
            self._outputs.append((change.place, trees.map_tensors(Tensor.detach, change.new)))
            self._shared.outputs.add(change.place.identity)
        return None

    def _find_more_roots(self, use: MemoryUse, walk: Walk) -> bool:
        """Looks for the modules of parameters that the step used, though no name in its code led to them."""
        owned = {id(param) for module in walk.modules for param in module._parameters.values()}
        strays = {id(param): param for param in use.parameters() if id(param) not in owned}
        strays = {key: param for key, param in strays.items() if key not in self._shared.searched}
        self._shared.searched.update(strays)
        if not strays:
            return False
        watched = {id(tensor) for tensor, _ in walk.watchlist.tensors}
        modules = [item for item in gc.get_objects() if issubclass(type(item), Module) and "_modules" in vars(item)]
        roots: list[Any] = [module for module in modules if not strays.keys().isdisjoint(map(id, module.parameters()))]
        roots += [param for key, param in strays.items() if key not in watched]
        roots = [root for root in roots if id(root) not in self._shared.reach.roots]
        for root in roots:
            self._shared.reach.add_root(root)
        return bool(roots)

    def mismatch(self) -> str | None:
        """What has changed, so that a replay would not equal a call of the function; None if nothing has."""
        if watching.modes(self._shared.gpu.type) != self._modes:
            return _MODES
        if not self._gradients.fit():
            return ""  # No cause to count: a few graphs cover the ways in which gradients accumulate.
        for change in self._snapshot.changes():
            if not self._is_harmless(change):
                return change.label
            self._snapshot.tolerate(change)
        if self._memory.is_abandoned():
            return "a tensor that the step reads"
        return next((change.label for change in self._host_tensors.changes()), None)

    def is_obsolete(self) -> bool:
        if watching.modes(self._shared.gpu.type) != self._modes:
            return False  # The check of layouts is only valid in the modes in which it was made.
        changes = [change for change in self._snapshot.changes() if not self._is_harmless(change)]
        return any(map(_is_final, changes)) or self._memory.is_abandoned()

    def _is_harmless(self, change: Change) -> bool:
        """An equal number, or another graph's output that this one does not read."""
        if change.place is None or not _is_alike(change):
            return False
        old = [tensor for tensor in trees.tensors_in(change.old) if not (tensor.requires_grad and tensor.is_leaf)]
        return not old or (change.place.identity in self._shared.outputs and not any(map(self._memory.includes, old)))

    def replay(self, is_first: bool = False) -> Any:
        if not is_first:  # The capture has run the step's Python, which has moved on to the state after the step.
            watching.refresh_numbers(self._numbers)
            self._gradients.before_replay()
        self.graph.replay()
        self._gradients.after_replay()
        torch.autograd.graph.increment_version(self._written)
        for place, value in self._outputs:
            place.write(trees.map_tensors(Tensor.clone, value))
        return trees.map_tensors(Tensor.clone, self._result)
