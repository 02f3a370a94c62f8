"""What every user of torch.distributed here shares."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchweld._core.versions import all_gather_single

Group = Any  # A process group, or None for all ranks. Builds without torch.distributed lack the class.
_transfers = 0


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def place_in(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not has_ranks():
        raise RuntimeError("this needs a process group: call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the process group that it was given")
    return rank, dist.get_world_size(group)


def check_rank_sizes(name: str, sizes: Sequence[int], own: int, group: Group) -> None:
    rank, ranks = place_in(group)
    if len(sizes) != ranks or sizes[rank] != own or min(sizes) < 0:
        raise ValueError(f"{name} must list the rows of {ranks} ranks, {own} for rank {rank}, got {list(sizes)}")


def stacked_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's tensor along a new first axis, outside autograd."""
    out = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    all_gather_single(out.view(-1), tensor.detach().contiguous().view(-1), group)
    return out


def count_transfer() -> None:
    """Backends count their collectives, but not sends, receives or reads of a peer's memory."""
    global _transfers
    _transfers += 1


def collectives_issued() -> int | None:
    """How many this process has issued in all its groups, transfers included. None if a backend keeps no count."""
    groups: Any = dist.distributed_c10d._world.pg_map
    try:
        backends = [group._get_backend(device) for group in groups for device in group._device_types]
        return _transfers + sum(backend._get_sequence_number_for_group() for backend in backends)
    except RuntimeError:
        return None


def chunk_of(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `count` things, as DTensor splits an axis. The last ranks may get few or none."""
    size = -(-count // ranks)
    return range(min(rank * size, count), min((rank + 1) * size, count))
