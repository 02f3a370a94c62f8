"""DTensors: kernels work on their local shards, and each sum is completed across the ranks that share the tensor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Sharding(NamedTuple):
    mesh: Any
    axes: tuple[int | None, ...]  # For each mesh dimension, the axis that it splits, counted back from the last.

    def all_reduce(self, values: Tensor, largest: bool = False, axis: int | None = None) -> None:
        """Combines `values` over the mesh dimensions that split `axis`, or any axis."""
        mesh_dims = [index for index, split in enumerate(self.axes) if split is not None and axis in (None, split)]
        if not mesh_dims:
            return
        # FSDP2's offload keeps shards on the CPU, where the mesh's backend may not reach.
        sent = values if values.device.type == self.mesh.device_type else values.to(self.mesh.device_type)
        # Gloo's and NCCL's maxima may drop a NaN; as integers, non-negative floats keep their order.
        bits = sent.view(torch.int64 if sent.itemsize == 8 else torch.int32) if largest else sent
        for mesh_dim in mesh_dims:
            dist.all_reduce(bits, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self.mesh.get_group(mesh_dim))
        if sent is not values:
            values.copy_(sent)


def is_sharded(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def split_axis(placement: Any, dims: int) -> int | None:
    """The axis that a placement splits, counted back from the last; None for a replica or a partial sum."""
    if placement.is_replicate() or placement.is_partial():
        return None
    # Not `is_shard`, which is False for the strided shards of FSDP2 over tensor parallelism.
    if not isinstance(getattr(placement, "dim", None), int):
        raise ValueError(f"a DTensor with the placement {placement!r} must be redistributed first")
    return placement.dim % dims - dims


def sharding_of(tensor: Any) -> Sharding | None:
    if not is_sharded(tensor):
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor with a partial placement must be redistributed first")
    return Sharding(tensor.device_mesh, tuple(split_axis(place, tensor.dim()) for place in tensor.placements))


def placement_of(tensor: Any, reduced: int | None = None) -> tuple[Any, tuple[Any, ...]] | None:
    """A DTensor's mesh and placements. With `reduced`, those of its sum over that axis, counted back from the last."""
    if not is_sharded(tensor):
        return None
    if reduced is None:
        return tensor.device_mesh, tensor.placements
    from torch.distributed.tensor import Replicate

    kept = (Replicate() if split_axis(place, tensor.dim()) == reduced else place for place in tensor.placements)
    return tensor.device_mesh, tuple(kept)


def check_placed_alike(tensors: Mapping[str, Any]) -> None:
    """Kernels pair the elements of local shards, so each tensor must hold the same part of the whole as the first."""
    first = next(iter(tensors.values()))
    for tensor in tensors.values():
        sharding_of(tensor)
        differs = is_sharded(tensor) and is_sharded(first) and placement_of(tensor) != placement_of(first)
        if differs or local(tensor).shape != local(first).shape:
            got = " and ".join(str(placement_of(one) or "a plain tensor") for one in (first, tensor))
            raise ValueError(f"tensors that go together must be sharded alike, got {got}: redistribute them first")


def placed_like(tensor: Any, like: Any) -> Tensor:
    """A DTensor gradient as its parameter is placed. Tensor parallelism leaves some gradients as partial sums."""
    if is_sharded(tensor) and is_sharded(like) and tensor.placements != like.placements:
        sharding_of(like)
        return tensor.redistribute(placements=like.placements).contiguous()
    return tensor


def gathered(tensor: Any) -> Tensor:
    """The whole tensor, on the device of its shard."""
    if not is_sharded(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)


def sharded_like(whole: Tensor, like: Any) -> Tensor:
    """This rank's part of a tensor that every rank has."""
    if not is_sharded(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(like.device)


def filled(like: Any, shape: Sequence[int], reduced: int, value: float, dtype: torch.dtype) -> Tensor:
    """New state for the parameter `like`. It is split as the parameter is, except along the axis `reduced`."""
    if len(shape) == 0 or (placement := placement_of(like, reduced)) is None:
        return torch.full(shape, value, dtype=dtype, device=like.device)
    from torch.distributed.tensor import DTensor

    own = list(local(like).shape)
    own[reduced] = 1
    values, whole = torch.full(own, value, dtype=dtype, device=like.device), torch.empty(shape, device="meta")
    # `from_local` moves an offloaded shard to the mesh's device.
    return DTensor.from_local(values, *placement, shape=whole.shape, stride=whole.stride()).to(like.device)
