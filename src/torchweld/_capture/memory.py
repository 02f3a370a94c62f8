"""Finds the memory that a capture uses but did not allocate, and keeps it from being freed."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from torchweld._core.versions import storage_has_other_owner


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # A wrapper has no memory of its own.
        return None
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage() if not tensor.is_sparse_csr else None


class MemoryUse(TorchDispatchMode):
    """Notes the arguments of each op that no earlier op has returned. It holds them weakly, so it frees nothing later.

    Attributes:
        drew_on_host: Whether an op drew random numbers on the CPU, which a replay would not draw again.
    """

    supports_higher_order_operators = True
    _torchweld_passive = True  # Our ops choose their kernels as they do with no mode.

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.drew_on_host = False
        self._device_type = device_type
        self._made: set[int] = set()
        self._used: dict[int, weakref.ref[UntypedStorage]] = {}
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._host_versions: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Or compiled code would fall back to eager.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.ops.aten.lift_fresh.default:
            self.note(_tensors((*args, *kwargs.values())))
        result = func(*args, **kwargs)
        for tensor in _tensors((result,)):
            if (storage := _storage(tensor)) is not None and storage.data_ptr() not in self._used:
                self._made.add(storage.data_ptr())
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.drew_on_host |= all(tensor.device.type != self._device_type for tensor in _tensors((result,)))
        return result

    def note(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (storage := _storage(tensor)) is None or not (address := storage.data_ptr()) or address in self._made:
                continue
            on_device = tensor.device.type == self._device_type
            if on_device:
                self._used[address] = weakref.ref(storage)
            if not on_device or isinstance(tensor, torch.nn.Parameter):
                self._tensors[id(tensor)] = tensor
            if not on_device and not tensor.is_inference():
                self._host_versions.setdefault(id(tensor), tensor._version)

    def includes(self, tensor: Tensor) -> bool:
        storage = _storage(tensor)
        return storage is None or storage.data_ptr() in self._used or id(tensor) in self._tensors

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors.values() if isinstance(tensor, torch.nn.Parameter)]

    def host_tensors(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors.values() if tensor.device.type != self._device_type]

    def wrote_on_host(self) -> bool:
        versions = self._host_versions
        written = (tensor for tensor in self.host_tensors() if id(tensor) in versions and not tensor.is_pinned())
        return any(tensor._version != versions[id(tensor)] for tensor in written)

    def storages(self, is_graphs_own: Callable[[int], bool]) -> list[UntypedStorage | None]:
        """None stands for one that has been freed since. Compiled code allocates unseen, hence the question."""
        return [storage() for address, storage in self._used.items() if not is_graphs_own(address)]


class HeldMemory:
    """Storages that a graph reads or writes. A snapshot watches most of them through their tensors."""

    def __init__(self, storages: list[UntypedStorage], watched: Iterable[Tensor]) -> None:
        known = {storage.data_ptr() for storage in map(_storage, watched) if storage is not None}
        self._storages = storages
        self._unwatched = [storage for storage in storages if storage.data_ptr() not in known]
        self._addresses = list(map(UntypedStorage.data_ptr, self._unwatched))
        self._all_addresses = set(map(UntypedStorage.data_ptr, storages))

    def includes(self, tensor: Tensor) -> bool:
        storage = _storage(tensor)
        return storage is None or storage.data_ptr() in self._all_addresses

    def is_abandoned(self) -> bool:
        """Whether the program has let go of some of it, and so must have put another tensor in its place."""
        moved = list(map(UntypedStorage.data_ptr, self._unwatched)) != self._addresses
        return moved or not all(map(storage_has_other_owner, self._unwatched))
