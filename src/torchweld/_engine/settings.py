"""Keeps each parameter group's numbers in a table on the device, where kernels and graph replays read them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._engine import observers
from torchweld._engine.tables import capturing

Number = float | Tensor
Group = dict[str, Any]
Numbers = Callable[[Group], dict[str, Number]]


def log(value: Number) -> Number:
    if isinstance(value, Tensor):
        return value.log()
    return math.log(value) if value > 0 else -math.inf


def _on_device(value: Number) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def _host_values(row: dict[str, Number]) -> list[float]:
    return [0.0 if _on_device(value) else float(value) for value in row.values()]


def _stream_beside_capture(device: torch.device) -> torch.cuda.Stream:
    """Torch hands out its streams in turn from a small pool, so a new one may be the very one that is capturing."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        if not capturing():
            return stream
    return _stream_beside_capture(device)


def _write(table: Tensor, values: Sequence[Any]) -> None:
    source = torch.tensor(values, dtype=table.dtype, device="cpu")
    if not table.is_cuda:
        table.copy_(source)
    elif not capturing():
        table.copy_(source.pin_memory(), non_blocking=True)
    else:
        # A captured write would put today's numbers back on every replay. `CapturedStep` drops such a graph.
        with torch.cuda.stream(None if observers.ACTIVE else _stream_beside_capture(table.device)):
            for cell, value in zip(table.flatten(), source.flatten().tolist(), strict=True):
                cell.fill_(value)


class _WatchedGroup(dict[str, Any]):
    """A parameter group that reports assignments, such as a scheduler's, between the replays of a graph
    that the user has captured with torch's own functions.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.listeners: dict[int, Callable[[Group], None]] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        for listener in self.listeners.values():
            listener(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Settings:
    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()
        self._rows: list[dict[str, Number]] = []
        self._host: list[list[float]] = []
        self._tables: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def refresh(self, groups: list[Group], numbers: Numbers) -> bool:
        """Brings the tables up to date for a step, and tells whether any number on the host has changed."""
        self._rows = [numbers(group) for group in groups]
        host = [_host_values(row) for row in self._rows]
        if len(host) != len(self._host):
            self._tables = {}
        changed = host != self._host
        self.names, self._host = tuple(self._rows[0]), host
        for table in self._tables.values():
            self._fill(table, changed)
        if capturing() and not observers.ACTIVE:  # `CapturedStep` calls `sync` before each replay instead.
            self._watch(groups, numbers)
        return changed

    def differs(self, groups: list[Group], numbers: Numbers) -> bool:
        return [_host_values(numbers(group)) for group in groups] != self._host

    def sync(self, groups: list[Group], numbers: Numbers) -> None:
        """Brings the tables up to date for a replay. The graph itself copies the numbers that are on the device."""
        if (host := [_host_values(numbers(group)) for group in groups]) != self._host:
            self._host = host
            for table in self._tables.values():
                _write(table, host)

    def table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        table = self._tables.get((device, dtype))
        if table is None:
            if capturing():
                raise RuntimeError("take one optimizer step before capturing one in a CUDA graph")
            table = self._tables[device, dtype] = torch.empty(
                len(self._host), len(self.names), dtype=dtype, device=device
            )
            self._fill(table, True)
        observers.note_tensors((table,))
        return table

    def _fill(self, table: Tensor, changed: bool) -> None:
        if changed:
            _write(table, self._host)
        for index, row in enumerate(self._rows):
            for slot, value in enumerate(row.values()):
                if isinstance(value, Tensor) and not value.is_cpu:
                    table[index, slot].copy_(value.reshape(()))

    def _watch(self, groups: list[Group], numbers: Numbers) -> None:
        for index, group in enumerate(groups):
            for name, value in self._rows[index].items():
                if isinstance(value, Tensor) and value.is_cpu:
                    raise ValueError(f"a captured step cannot follow a CPU tensor: make {name} a float or a GPU tensor")
            watched = groups[index] = group if isinstance(group, _WatchedGroup) else _WatchedGroup(group)
            watched.listeners[id(self)] = functools.partial(self._follow, index, numbers)

    def _follow(self, index: int, numbers: Numbers, group: Group) -> None:
        values = _host_values(numbers(group))
        if values != self._host[index]:
            self._host[index] = values
            for table in self._tables.values():
                _write(table[index], values)
