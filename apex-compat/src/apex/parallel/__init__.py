"""Data parallelism, synchronized batch norm and LARC."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from apex.parallel import LARC
from apex.parallel.distributed import DistributedDataParallel, Reducer
from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm
from torchweld._interop import Group, place_in

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]


def convert_syncbn_model(module: torch.nn.Module, process_group: Group = None, channel_last: bool = False) -> Any:
    """The new norms share the old ones' parameters and statistics. One with a `forward` of its own is refused."""
    norms = [
        (name, norm) for name, norm in module.named_modules(remove_duplicate=False) if isinstance(norm, _BatchNorm)
    ]
    synced: dict[torch.nn.Module, Any] = {
        norm: norm if isinstance(norm, SyncBatchNorm) else SyncBatchNorm.convert_sync_batchnorm(norm)
        for _, norm in norms
    }
    for name, norm in norms:
        if type(synced[norm]) is SyncBatchNorm:
            synced[norm].process_group, synced[norm].channel_last = process_group, channel_last
        if name:
            module.set_submodule(name, synced[norm])
    return synced.get(module, module)


@functools.cache
def _consecutive_ranks(group_size: int, _world: Group) -> Group:
    return dist.new_subgroups(group_size)[0]


def create_syncbn_process_group(group_size: int) -> Group:
    """This rank's run of `group_size` consecutive ranks; None, for all ranks, if that is 0. Every rank must call it."""
    if group_size == 0:
        return None
    if group_size < 0 or place_in(None)[1] % group_size:
        raise ValueError(f"group_size must divide the {place_in(None)[1]} ranks, got {group_size}")
    return _consecutive_ranks(group_size, dist.group.WORLD)
