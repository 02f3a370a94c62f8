"""The processes that train one recipe together. They split each batch, so any count of them trains the same model."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import has_ranks

_Value = TypeVar("_Value")


@contextlib.contextmanager
def joined() -> Iterator[torch.device]:
    """This process's device. Under torchrun, it is in the process group meanwhile."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo")
    yield device
    dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if has_ranks() else 0


def count() -> int:
    return dist.get_world_size() if has_ranks() else 1


def shares(batch: int) -> list[int]:
    return [batch // count() + (other < batch % count()) for other in range(count())]


def own_rows(batch: int) -> slice:
    sizes = shares(batch)
    return slice(sum(sizes[: rank()]), sum(sizes[: rank() + 1]))


def weighed(mean_loss: Tensor, batch: int) -> Tensor:
    """So that the plain mean over ranks is the mean over the whole batch, however unevenly that splits."""
    return mean_loss * (shares(batch)[rank()] * count() / batch) if batch % count() else mean_loss


def averaged(values: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(values)
    return values / count()


def from_first(value: _Value) -> _Value:
    box = [value]
    if count() > 1:
        dist.broadcast_object_list(box, 0)
    return box[0]


def data_parallel(module: torch.nn.Module) -> Any:
    return torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True) if count() > 1 else module
