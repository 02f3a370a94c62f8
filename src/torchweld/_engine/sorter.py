"""Sorts plain lists of tensors into buckets. That takes longer than the kernels, so it is kept for like lists."""

import collections
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import reference_is_forced, requested_backend
from torchweld._core.sharding import is_sharded
from torchweld._core.versions import layout_guard
from torchweld._engine.bucket import Bucket, Controls, Member, sort_into_buckets
from torchweld._engine.rule import NO_FLAGS, Flags
from torchweld._engine.tables import addresses_of, capturing

# Equally long lists, named as a bucket's columns are. "target" comes first.
Columns = Mapping[str, Sequence[Tensor]]

_MOST_REMEMBERED = 256


class Sorting:
    """The buckets of some lists, which also serve any others that it `fits`."""

    def __init__(self, columns: Columns, paired: Columns, flags: Flags) -> None:
        rows = enumerate(zip(*paired.values(), strict=True))
        members = (Member(slot, dict(zip(paired, row, strict=True)), flags=flags) for slot, row in rows)
        self._buckets = sort_into_buckets(members)
        # Only buckets on the kernels hold addresses alone. A graph's tables are filled when it runs.
        self.is_reusable = (
            all(bucket.on_kernels for bucket in self._buckets)
            and not any(map(is_sharded, itertools.chain(*columns.values())))
            and not capturing()
        )
        watched = columns if self.is_reusable else {}
        # A guard never passes tensors among which one comes twice, as in work in place. So each list has its own.
        self._guards = {name: layout_guard(column) for name, column in watched.items()}
        self._addresses = {name: addresses_of(column) for name, column in watched.items()}

    def fits(self, columns: Columns) -> bool:
        return all(guard(*columns[name]) for name, guard in self._guards.items())

    def buckets_at(self, columns: Columns) -> list[Bucket]:
        """The buckets, pointed at these lists and with no controls. They hold until the next call."""
        for name in self._guards:
            # Popped, so that an interrupt leaves no list that is taken for attached.
            if (addresses := addresses_of(columns[name])) != self._addresses.pop(name, None):
                for bucket in self._buckets:
                    bucket.attach(name, list(map(columns[name].__getitem__, bucket.slots)), same_sizes=True)
            self._addresses[name] = addresses
        for bucket in self._buckets:
            bucket.controls = Controls()
        return self._buckets


class Sorter(threading.local):
    """Remembers the sortings of callers that check their lists alike. Buckets change, so each thread has its own."""

    def __init__(self) -> None:
        self._remembered: collections.OrderedDict[Any, Sorting] = collections.OrderedDict()

    def sort(self, columns: Columns, pair: Callable[[], Columns], flags: Flags = NO_FLAGS) -> Sorting:
        """`pair` checks the layouts and gives every list the targets' shapes. Layouts seen before skip it."""
        targets = columns["target"]
        if not targets or capturing():
            return Sorting(columns, pair(), flags)
        stream = torch.cuda.current_stream(targets[0].device) if targets[0].is_cuda else None
        kinds = tuple((name, column[0].dtype, column[0].requires_grad) for name, column in columns.items())
        key = kinds, tuple(map(Tensor.numel, targets)), flags, stream, requested_backend(), reference_is_forced()
        sorting = self._remembered.pop(key, None)
        if sorting is None or not sorting.fits(columns):
            sorting = Sorting(columns, pair(), flags)
        if sorting.is_reusable:
            self._remembered[key] = sorting
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        return sorting
