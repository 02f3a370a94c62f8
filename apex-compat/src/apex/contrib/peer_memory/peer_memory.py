"""`PeerMemoryPool`."""

import functools
import math
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._interop import place_in

_ALIGNMENT = 256


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class PeerMemoryPool:
    """Every rank makes one, and peers then allocate the same tensors in the same order.

    The memory is torch's symmetric memory on the current GPU, or with no GPU a mapped file. It is taken at first use.
    """

    alignment = _ALIGNMENT

    def __init__(self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None) -> None:
        rank, ranks = place_in(None)
        local = min(torch.cuda.device_count() or ranks, ranks)
        first = rank // local * local
        self.peer_ranks = list(range(first, min(first + local, ranks)) if peer_ranks is None else peer_ranks)
        if rank not in self.peer_ranks:
            raise ValueError(f"peer_ranks must hold this rank, {rank}, got {self.peer_ranks}")
        self.static_size, self.dynamic_size = _aligned(static_size), _aligned(dynamic_size)
        self.static_offset = self.dynamic_offset = 0
        everyones: list[Any] = [None] * ranks
        dist.all_gather_object(everyones, tuple(sorted(self.peer_ranks)))
        groups = {peers: dist.new_group(list(peers)) for peers in sorted(set(everyones))}
        self._group: Any = groups[everyones[rank]]

    @functools.cached_property
    def _memories(self) -> list[Tensor]:
        size, places = self.static_size + self.dynamic_size, map(sorted(self.peer_ranks).index, self.peer_ranks)
        if torch.cuda.is_available():
            from torch.distributed import _symmetric_memory as symmetric

            self._own = symmetric.empty(
                size, dtype=torch.uint8, device=torch.device("cuda", torch.cuda.current_device())
            )
            self._own.zero_()
            self._peers = symmetric.rendezvous(self._own, self._group)
            self._peers.barrier(0)
            return [self._peers.get_buffer(place, (size,), torch.uint8) for place in places]
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(size)
            names: list[Any] = [None] * len(self.peer_ranks)
            dist.all_gather_object(names, file.name, self._group)
            memories = [torch.from_file(names[place], shared=True, size=size, dtype=torch.uint8) for place in places]
            dist.barrier(self._group)
        return memories

    def reset(self) -> None:
        self.dynamic_offset = 0

    def allocate_peer_tensors(
        self, shape: Sequence[int], dtype: torch.dtype, channels_last: bool, dynamic: bool
    ) -> list[Tensor]:
        """One tensor for each peer, in that peer's memory."""
        part, size = "dynamic" if dynamic else "static", math.prod(shape) * dtype.itemsize
        start = _aligned(getattr(self, f"{part}_offset"))
        if start + size > (capacity := getattr(self, f"{part}_size")):
            raise MemoryError(
                f"the pool's {part} part has {max(capacity - start, 0)} bytes left, and {size} are needed"
            )
        setattr(self, f"{part}_offset", start + size)
        start += self.static_size if dynamic else 0
        flats = [memory[start : start + size].view(dtype) for memory in self._memories]
        if channels_last:
            return [flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) for flat in flats]
        return [flat.view(tuple(shape)) for flat in flats]
