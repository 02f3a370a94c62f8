"""Remembers what some containers, attributes and tensors hold, and tells cheaply whether any of it has changed.

Nothing here knows about graphs or optimizers. When nothing has changed, every loop of the check runs in C.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchweld._capture import trees
from torchweld._core.sharding import local
from torchweld._core.versions import layout_guard

MISSING: Any = object()
CONSTANTS = (int, float, complex, str, bytes, type(None), range, slice, torch.dtype, torch.device, np.number, np.bool_)
_HOOKS = tuple(map(operator.attrgetter, ("_backward_hooks", "_post_accumulate_grad_hooks")))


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
        if isinstance(self.owner, list | collections.deque):
            return lambda: self.owner[self.key] if self.key < len(self.owner) else MISSING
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
    record: Any = None  # The snapshot expects `record[record_key]` there.
    record_key: Any = None

    def expect(self, value: Any) -> None:
        self.record[self.record_key] = value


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
    is_value = isinstance(value, Hashable) and not isinstance(value, Tensor)
    return (type(value), value) if is_value else id(value)


def outline(value: Any) -> Any:
    """Equal for values that differ at most in which tensors they hold. Trainable tensors must be the same ones."""
    return trees.describe(value, _outline_leaf)


class _RefusingTensorOps(TorchFunctionMode):
    def __torch_function__(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("two tensors are never equal here, whatever their values")


def _equal(first: Any, second: Any) -> bool:
    """Python's containers compare their items by identity first, so this is fast when nothing has changed."""
    try:
        with _RefusingTensorOps():
            return first is second or bool(first == second)
    except Exception:  # Any object's `==` may run here, such as an array's.
        return False


def _plain_copy(container: Any) -> Any:
    if isinstance(container, dict):
        return dict(dict.items(container))
    return next(kind for kind in (list, set, collections.deque) if isinstance(container, kind))(container)


def _first_difference(old: Iterable[Any], new: Iterable[Any]) -> int:
    return list(map(operator.eq, old, new)).index(False)


class Snapshot:
    """It keeps alive all that it watches, so an address or an `id` cannot come to mean something else."""

    def __init__(self, watchlist: Watchlist) -> None:
        self._watchlist = watchlist
        self._sized = [container for container, _ in watchlist.lengths]
        self._lengths = list(map(len, self._sized))
        # Most containers are a module's empty dicts of hooks, and those have a cheaper test.
        self._empty = [container for container, _ in watchlist.containers if not len(container)]
        self._filled = [container for container, _ in watchlist.containers if len(container)]
        self._copies = list(map(_plain_copy, self._filled))
        self._labels = {id(container): label for container, label in watchlist.containers}
        self._readers = [place.reader() for place in watchlist.places]
        self._values = list(map(operator.call, self._readers))
        self._tolerated: dict[tuple[int, Any], tuple[Callable[[], Any], Any, Change]] = {}

        dense = [(local(tensor), label) for tensor, label in watchlist.tensors if tensor.layout == torch.strided]
        self._dense = list({id(tensor): (tensor, label) for tensor, label in dense}.values())
        self.tensors = [tensor for tensor, _ in self._dense]
        self.trainable = [tensor for tensor, _ in watchlist.tensors if tensor.requires_grad and tensor.is_leaf]
        self._same_layouts = layout_guard(self.tensors)
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._hooks = self._read_hooks()
        self._probed = [probe() for probe, _ in watchlist.probes]

    def changes(self) -> list[Change]:
        """Every value that was replaced by an unequal one; or, if something greater has happened, the first such."""
        if any(self._empty) and (filled := self._first_filled()) is not None:
            return [Change(self._labels[id(filled)])]
        if (lengths := list(map(len, self._sized))) != self._lengths:
            return [Change(self._watchlist.lengths[_first_difference(self._lengths, lengths)][1])]
        if (addresses := list(map(Tensor.data_ptr, self.tensors))) != self._addresses:
            return [Change(f"the memory of {self._dense[_first_difference(self._addresses, addresses)][1]}")]
        for (probe, label), probed in zip(self._watchlist.probes, self._probed, strict=True):
            if probe() != probed:
                return [Change(label)]
        if not self._same_layouts(*self.tensors) or self._read_hooks() != self._hooks:
            return [Change("a tensor's shape, dtype, requires_grad or hooks")]
        for read, expected, change in self._tolerated.values():
            change.expect(value if outline(value := read()) == expected else change.old)
        values = list(map(operator.call, self._readers))
        return [] if _equal((values, self._filled), (self._values, self._copies)) else list(self._replacements(values))

    def tolerate(self, change: Change) -> None:
        """From now on, that place may hold any value with the outline of the old one."""
        assert change.place is not None
        self._tolerated[id(change.record), change.record_key] = change.place.reader(), outline(change.old), change

    def _read_hooks(self) -> list[Any]:
        return [*itertools.chain.from_iterable(map(read, self.trainable) for read in _HOOKS)]

    def _first_filled(self) -> Any:
        """Not counting one that was filled and then replaced by a new one, as a `GradScaler`'s record of a step is."""
        for index, container in enumerate(self._empty):
            if not container:
                continue
            holders = [entry for entry in self._entries() if entry[1][entry[2]] is container]
            if not holders or any(place.reader()() is container for place, _, _ in holders):
                return container
            empty = self._empty[index] = copy.copy(container)
            empty.clear()
            for _, record, key in holders:
                record[key] = empty
        return None

    def _entries(self) -> Iterator[tuple[Place, Any, Any]]:
        """Each variable and dict item, with the record and the key under which its expected value is kept."""
        for index, place in enumerate(self._watchlist.places):
            yield place, self._values, index
        for container, record in zip(self._filled, self._copies, strict=True):
            if isinstance(record, dict):
                yield from ((Place(container, key, ""), record, key) for key in record)

    def _replacements(self, values: list[Any]) -> Iterator[Change]:
        for index, (place, old, new) in enumerate(zip(self._watchlist.places, self._values, values, strict=True)):
            if old is not new and not _equal(old, new):
                yield Change(place.label, place, old, new, self._values, index)
        for container, record in zip(self._filled, self._copies, strict=True):
            if _equal(container, record):
                continue
            now, label = _plain_copy(container), self._labels[id(container)]
            is_dict = isinstance(now, dict)
            if len(now) != len(record) or isinstance(now, set) or (is_dict and now.keys() != record.keys()):
                yield Change(label)
                continue
            for key in record if is_dict else range(len(record)):
                if not _equal(record[key], now[key]):
                    place = Place(container, key, item_label(label, key))
                    yield Change(place.label, place, record[key], now[key], record, key)


def item_label(label: str, key: Any) -> str:
    """A label that ends in a dot stands for an object's attributes."""
    return f"{label}{key}" if label.endswith(".") else f"{label}[{repr(key) if isinstance(key, str | int) else '...'}]"
