"""DTensors: kernels work on their local shards, and each sum is completed across the ranks that share the tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Sharding(NamedTuple):
    mesh: Any
    axes: tuple[int | None, ...]  # For each mesh dimension, the axis that it splits, counted back from the last.

    def all_reduce(self, values: Tensor, largest: bool = False, axis: int | None = None) -> None:
        """Combines `values` over the mesh dimensions that split `axis`, or any axis."""
        for mesh_dim, split in enumerate(self.axes):
            if split is not None and axis in (None, split):
                # Gloo's and NCCL's maxima may drop a NaN; as integers, non-negative floats keep their order.
                bits = values.view(torch.int64 if values.itemsize == 8 else torch.int32) if largest else values
                dist.all_reduce(
                    bits, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self.mesh.get_group(mesh_dim)
                )


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def sharding_of(tensor: Any) -> Sharding | None:
    if not is_sharded(tensor):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor with a partial placement must be redistributed first")
    axes = tuple(None if place.is_replicate() else place.dim - tensor.dim() for place in tensor.placements)
    return Sharding(tensor.device_mesh, axes)


def placed_like(tensor: Any, like: Any) -> Tensor:
    """A DTensor gradient as its parameter is placed. Tensor parallelism leaves some gradients as partial sums."""
    if is_sharded(tensor) and tensor.placements != like.placements:
        return tensor.redistribute(placements=like.placements).contiguous()
    return tensor


def gathered(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that every rank has."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def filled(like: Any, shape: Sequence[int], reduced: int, value: float, dtype: torch.dtype) -> Tensor:
    """New state for the parameter `like`. It is split as the parameter is, except along the axis `reduced`."""
    if len(shape) == 0 or not is_sharded(like):
        return torch.full(shape, value, dtype=dtype, device=like.device)
    from torch.distributed.tensor import Replicate, full

    placements = [Replicate() if place.is_shard(reduced % like.dim()) else place for place in like.placements]
    return full(shape, value, dtype=dtype, device_mesh=like.device_mesh, placements=placements)
