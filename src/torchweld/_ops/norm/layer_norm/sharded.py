"""Norms of DTensors. Each rank normalizes its own rows, and a parameter's gradient is a partial sum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.sharding import split_axis


def on_own_rows(run: Callable[..., Any], dims: int, rows: Sequence[Any], **parameters: Any) -> Any:
    """Calls `run(*rows, **parameters, shard=...)` on local tensors. A plain tensor counts as the same on every rank.

    Args:
        dims: How many of the last axes are normalized. Only a split of one of those, or a partial sum, is gathered.
        rows: The input, and tensors of its shape.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    input = rows[0]
    mesh = input.device_mesh
    for tensor in (*rows, *parameters.values()):
        if isinstance(tensor, DTensor) and tensor.device_mesh != mesh:
            raise ValueError(f"a norm's DTensors must share the input's mesh, {mesh}, got {tensor.device_mesh}")
    splits = [(split_axis(place, input.dim()) or 0) < -dims for place in input.placements]
    placements = [place if split else Replicate() for place, split in zip(input.placements, splits, strict=True)]
    whole, summed = [Replicate()] * mesh.ndim, [Partial() if split else Replicate() for split in splits]

    def local(tensor: Any, wanted: list[Any], gradient: list[Any]) -> Tensor | None:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, whole)
        if list(tensor.placements) != wanted:
            tensor = tensor.redistribute(mesh, wanted)
        return tensor.to_local(grad_placements=gradient)

    def spread(tensor: Tensor) -> Tensor:
        stride = torch.empty(input.shape, device="meta").stride()
        return DTensor.from_local(tensor.contiguous(), mesh, placements, shape=input.shape, stride=stride)

    shard = 0
    for axis, split in enumerate(splits):
        shard = shard * mesh.size(axis) + split * mesh.get_local_rank(axis)
    result = run(
        *(local(tensor, placements, placements) for tensor in rows),
        **{name: local(tensor, whole, summed) for name, tensor in parameters.items()},
        shard=shard,
    )
    return tuple(map(spread, result)) if isinstance(result, tuple) else spread(result)
