"""Remembers what some containers, attributes and tensors hold, and tells cheaply whether any of it has changed.

Nothing here knows about graphs or optimizers. When nothing has changed, every loop of the check runs in C.
"""

import bisect
import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchweld._capture import trees
from torchweld._core.sharding import local
from torchweld._core.versions import layout_guard

MISSING: Any = object()
CONSTANTS = (int, float, complex, str, bytes, type(None), range, slice, torch.dtype, torch.device, np.number, np.bool_)
_TENSOR_STATE = tuple(map(operator.attrgetter, ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")))


def _read_cell(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return MISSING


class Place(NamedTuple):
    """Somewhere that holds a value: an item of a container, a closure's cell, or an attribute."""

    owner: Any
    key: Any
    label: str

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.owner), self.key

    def reader(self) -> Callable[[], Any]:
        if isinstance(self.owner, dict):
            return functools.partial(dict.get, self.owner, self.key, MISSING)
        if isinstance(self.owner, types.MappingProxyType):
            return functools.partial(self.owner.get, self.key, MISSING)
        if isinstance(self.owner, types.CellType):
            return functools.partial(_read_cell, self.owner)
        return functools.partial(getattr, self.owner, self.key, MISSING)

    def write(self, value: Any) -> None:
        if hasattr(self.owner, "__setitem__"):
            self.owner[self.key] = value
        else:
            setattr(self.owner, self.key, value)


class Change(NamedTuple):
    """`place` is None if the change is more than one value replaced by another."""

    label: str
    place: Place | None = None
    old: Any = None
    new: Any = None
    position: int = -1


@dataclasses.dataclass
class Watchlist:
    """What to watch. Each entry has a label, by which a message names it to the user."""

    containers: list[tuple[Any, str]] = dataclasses.field(default_factory=list)  # Their length and their items.
    lengths: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    places: list[Place] = dataclasses.field(default_factory=list)
    tensors: list[tuple[Tensor, str]] = dataclasses.field(default_factory=list)  # Where they lie, not their values.
    probes: list[tuple[Callable[[], Any], str]] = dataclasses.field(default_factory=list)  # Compared with `==`.


def _outline_leaf(value: Any) -> Any:
    if isinstance(value, CONSTANTS):
        return type(value), repr(value)
    if isinstance(value, Tensor) and not (value.requires_grad and value.is_leaf):
        return Tensor, value.dtype, value.device
    return id(value)


def outline(value: Any) -> Any:
    """Equal for values that differ at most in which tensors they hold. Trainable tensors must be the same ones."""
    return trees.describe(value, _outline_leaf)


def _first_difference(old: Iterable[Any], new: Iterable[Any]) -> int:
    return list(map(operator.eq, old, new)).index(False)


class Snapshot:
    """It keeps alive all that it watches, so an address or an `id` cannot come to mean something else."""

    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._sized = [container for container, _ in watchlist.containers + watchlist.lengths]
        self._lengths = list(map(len, self._sized))
        self._filled = [(container, label) for container, label in watchlist.containers if len(container)]
        self._views = [dict.values(held) if isinstance(held, dict) else held for held, _ in self._filled]
        self._starts = list(itertools.accumulate(map(len, self._views), initial=len(watchlist.places)))
        self._readers = [place.reader() for place in watchlist.places]
        self._values = self._read_values()
        self._outlines: dict[int, tuple[Any, Any]] = {}

        dense = [(local(tensor), label) for tensor, label in watchlist.tensors if tensor.layout == torch.strided]
        self._dense = list({id(tensor): (tensor, label) for tensor, label in dense}.values())
        self.tensors = [tensor for tensor, _ in self._dense]
        self.trainable = [tensor for tensor, _ in watchlist.tensors if tensor.requires_grad and tensor.is_leaf]
        self._same_layouts = layout_guard(self.tensors)
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._hooks = self._read_hooks()
        self._probed = [probe() for probe, _ in watchlist.probes]

    def changes(self) -> list[Change]:
        """Every value that was replaced; or, if something greater has happened, the first such thing."""
        if (
            list(map(len, self._sized)) != self._lengths
            and (lengths := self._lengths_without_scratch()) != self._lengths
        ):
            labelled = self._watchlist.containers + self._watchlist.lengths
            return [Change(labelled[_first_difference(self._lengths, lengths)][1])]
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            return [Change(f"the memory of {self._dense[_first_difference(self._addresses, addresses)][1]}")]
        for (probe, label), probed in zip(self._watchlist.probes, self._probed, strict=True):
            if probe() != probed:
                return [Change(label)]
        if not self._same_layouts(*self.tensors) or not all(map(operator.is_, self._read_hooks(), self._hooks)):
            return [Change("a tensor's shape, dtype, requires_grad or hooks")]
        values = self._read_values()
        for position, (expected, old) in self._outlines.items():
            self._values[position] = values[position] if outline(values[position]) == expected else old
        if all(map(operator.is_, values, self._values)):
            return []
        replaced = itertools.compress(itertools.count(), map(operator.is_not, values, self._values))
        places = {position: self._place(position) for position in replaced}
        return [Change(place.label, place, self._values[at], values[at], at) for at, place in places.items()]

    def tolerate(self, change: Change) -> None:
        """From now on, that place may hold any value with the outline of the old one."""
        self._outlines[change.position] = outline(change.old), change.old

    def _lengths_without_scratch(self) -> list[int]:
        """An empty container may be filled and then replaced by a new one, as a `GradScaler`'s record of a step is."""
        replaced = set(map(id, self._values)) - set(map(id, self._read_values()))
        for index, container in enumerate(self._sized):
            if not self._lengths[index] and len(container) and id(container) in replaced:
                empty = self._sized[index] = copy.copy(container)
                empty.clear()
                self._values = [empty if value is container else value for value in self._values]
        return list(map(len, self._sized))

    def _read_values(self) -> list[Any]:
        return [*map(operator.call, self._readers), *itertools.chain.from_iterable(self._views)]

    def _read_hooks(self) -> list[Any]:
        return [*itertools.chain.from_iterable(map(read, self.trainable) for read in _TENSOR_STATE)]

    def _place(self, position: int) -> Place:
        if position < self._starts[0]:
            return self._watchlist.places[position]
        which = bisect.bisect_right(self._starts, position) - 1
        (container, label), key = self._filled[which], position - self._starts[which]
        if isinstance(container, dict):
            key = next(itertools.islice(dict.keys(container), key, None))
        return Place(container, key, item_label(label, key))


def item_label(label: str, key: Any) -> str:
    """A label that ends in a dot stands for an object's attributes."""
    return f"{label}{key}" if label.endswith(".") else f"{label}[{repr(key) if isinstance(key, str | int) else '...'}]"
