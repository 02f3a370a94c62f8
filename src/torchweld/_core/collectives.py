"""What every user of torch.distributed here shares."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchweld._core.versions import all_gather_single

Group = Any  # A process group, or None for all ranks. Builds without torch.distributed lack the class.


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def place_in(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not has_ranks():
        raise RuntimeError("this needs a process group: call torch.distributed.init_process_group first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the process group that it was given")
    return rank, dist.get_world_size(group)


def stacked_over_ranks(tensor: Tensor, group: Group) -> Tensor:
    """Every rank's tensor along a new first axis, outside autograd."""
    out = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    all_gather_single(out.view(-1), tensor.detach().contiguous().view(-1), group)
    return out


def chunk_of(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `count` things, as DTensor splits an axis. The last ranks may get few or none."""
    size = -(-count // ranks)
    return range(min(rank * size, count), min((rank + 1) * size, count))
