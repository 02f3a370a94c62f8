"""Lays a bucket's tensors out in one buffer as batches of matrices, and has each matrix orthogonalized on one rank."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import chunk_of
from torchweld._core.sharding import gathered, local, sharded_like
from torchweld._engine.bucket import Bucket
from torchweld._engine.newton_schulz import Iteration, orthogonalize_, staging_dtypes

Shape = tuple[int, ...]
_ALIGNMENT = 8  # Elements. Wide loads need it.


def matrix_shape(shape: Sequence[int], stacked: bool) -> tuple[int, int]:
    """The rows and columns of the tensor's matrices. Unless it is a stack, all axes after the first are columns."""
    return (shape[-2], shape[-1]) if stacked else (shape[0], math.prod(shape[1:]))


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def matrices_in_memory(shape: Shape, strides: Shape, stacked: bool) -> tuple[int, int] | None:
    """The shape of the row-major matrices that a tensor's memory holds, or None if it holds none.

    They may be transposed, or have their columns in another order, since the result then changes alike.
    """
    order = sorted((axis for axis, size in enumerate(shape) if size > 1), key=strides.__getitem__, reverse=True)
    if tuple(strides[axis] for axis in order) != _row_major(tuple(shape[axis] for axis in order)):
        return None
    (rows, columns), row_axis = matrix_shape(shape, stacked), len(shape) - 2 if stacked else 0
    within = [axis for axis in order if axis >= row_axis]
    if order[len(order) - len(within) :] != within:
        return None
    if rows == 1 or within[:1] == [row_axis]:
        return rows, columns
    return (columns, rows) if within[-1:] == [row_axis] else None


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Layout(NamedTuple):
    """Where tensors lie in a flat buffer."""

    size: int
    places: list[tuple[Shape, Shape, int]]  # Each tensor's shape, strides and offset.
    batches: list[tuple[int, int, int, int]]  # Start, end, rows and columns.

    def views(self, flat: Tensor) -> list[Tensor]:
        return list(itertools.starmap(flat.as_strided, self.places))

    def orthogonalize_(self, flat: Tensor, dtype: torch.dtype, iteration: Iteration) -> None:
        for start, end, rows, columns in self.batches:
            if end > start:
                orthogonalize_(flat[start:end].view(-1, rows, columns), dtype, iteration)


@functools.lru_cache(maxsize=256)
def _batched(shapes: tuple[Shape, ...], strides: tuple[Shape, ...] | None, stacked: bool) -> _Layout:
    """Matrices of one shape lie side by side. Each tensor keeps its strides, if given, since kernels pair by place."""
    alike: dict[tuple[int, int], list[tuple[int, Shape]]] = {}
    for index, shape in enumerate(shapes):
        if strides is not None and (found := matrices_in_memory(shape, strides[index], stacked)):
            alike.setdefault(found, []).append((index, strides[index]))
        else:
            alike.setdefault(matrix_shape(shape, stacked), []).append((index, _row_major(shape)))
    places, batches, end = {}, [], 0
    for (rows, columns), members in alike.items():
        start = end = _aligned(end)
        for index, kept in members:
            places[index] = shapes[index], kept, end
            end += math.prod(shapes[index])
        batches.append((start, end, rows, columns))
    return _Layout(end, [places[index] for index in range(len(shapes))], batches)


def _in_turn(shapes: Iterable[Shape]) -> _Layout:
    listed = list(shapes)
    *offsets, size = itertools.accumulate((_aligned(math.prod(shape)) for shape in listed), initial=0)
    return _Layout(size, list(zip(listed, map(_row_major, listed), offsets, strict=True)), [])


class Staging:
    """Holds a bucket's updates between the engine's two passes. On its own, it serves matrices that are whole here.

    Attributes:
        updates: For each of the bucket's tensors, where its update is to be written.
    """

    def __init__(self, bucket: Bucket, stacked: bool) -> None:
        self._bucket, self._stacked = bucket, stacked
        staged_dtype, self._dtype = staging_dtypes(bucket.device, bucket.dtype)
        self._layout = self._lay_out()
        self._flat = torch.empty(self._layout.size, dtype=staged_dtype, device=bucket.device)
        self.updates = self._layout.views(self._flat)

    def _lay_out(self) -> _Layout:
        strides = tuple(self._bucket.local_strides) if self._bucket.sharding is None else None
        return _batched(tuple(self._bucket.local_shapes), strides, self._stacked)

    def _orthogonalize(self, iteration: Iteration) -> None:
        self._layout.orthogonalize_(self._flat, self._dtype, iteration)

    def orthogonalized(self, iteration: Iteration) -> list[Tensor]:
        """The results, in the memory of the updates. Every rank must call it."""
        self._orthogonalize(iteration)
        return self._layout.views(self._flat.view(self._dtype))


class _Exchanged(Staging):
    """For matrices that one mesh dimension splits. One all-to-all takes each to its owner, and one back."""

    def __init__(self, bucket: Bucket, stacked: bool, mesh_dim: int) -> None:
        assert bucket.sharding is not None
        self._mesh, self._axis = bucket.sharding.mesh, bucket.sharding.axes[mesh_dim] or 0
        self._group, self._rank = self._mesh.get_group(mesh_dim), self._mesh.get_local_rank(mesh_dim)
        self._ranks = self._mesh.size(mesh_dim)
        super().__init__(bucket, stacked)

    def _lay_out(self) -> _Layout:
        """The tensors are dealt out in turn, and lie in the order of their owners, so the buffer is sent as it is."""
        shapes, ranks = self._bucket.local_shapes, self._ranks
        order = sorted(range(len(shapes)), key=lambda index: index % ranks)
        layout = _in_turn(shapes[index] for index in order)
        places = dict(zip(order, layout.places, strict=True))
        return layout._replace(places=[places[index] for index in range(len(shapes))])

    def _orthogonalize(self, iteration: Iteration) -> None:
        bucket, ranks, axis = self._bucket, self._ranks, self._axis
        sent = self._flat.to(self._mesh.device_type)  # FSDP2's offload keeps shards on the CPU.
        layout = _batched(tuple(bucket.shapes[self._rank :: ranks]), None, self._stacked)
        flat = sent.new_empty(layout.size)
        wholes = layout.views(flat)
        pieces = [[_piece(whole, axis, rank, ranks) for whole in wholes] for rank in range(ranks)]
        in_wholes = list(itertools.chain.from_iterable(pieces))
        arrival = _in_turn(piece.shape for piece in in_wholes)
        received = sent.new_empty(arrival.size)
        in_transit = arrival.views(received)
        sent_sizes = [_in_turn(bucket.local_shapes[rank::ranks]).size for rank in range(ranks)]
        received_sizes = [sum(_aligned(piece.numel()) for piece in part) for part in pieces]

        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        _copy_bits(in_wholes, in_transit)
        layout.orthogonalize_(flat, self._dtype, iteration)
        _copy_bits(in_transit, in_wholes)
        dist.all_to_all_single(sent, received, sent_sizes, received_sizes, self._group)
        self._flat.copy_(sent)


def _piece(whole: Tensor, axis: int, rank: int, ranks: int) -> Tensor:
    own = chunk_of(whole.shape[axis], rank, ranks)
    return whole.narrow(axis, own.start, len(own))


def _copy_bits(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """As integers, since the results are not of the buffers' dtype."""
    if sources:
        bits = torch.int16 if sources[0].itemsize == 2 else torch.int64
        torch._foreach_copy_([tensor.view(bits) for tensor in destinations], [tensor.view(bits) for tensor in sources])


class _Gathered(Staging):
    """For matrices that several mesh dimensions split. Every rank gathers each one, and its owner shares the result."""

    def _lay_out(self) -> _Layout:
        return _in_turn(self._bucket.local_shapes)

    def _orthogonalize(self, iteration: Iteration) -> None:
        from torch.distributed.tensor import DTensor

        bucket, sharding = self._bucket, self._bucket.sharding
        assert sharding is not None
        rank, ranks, mesh = 0, 1, sharding.mesh
        for mesh_dim in _splitting(sharding):
            rank, ranks = rank * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim), ranks * mesh.size(mesh_dim)
        for first in range(0, len(self.updates), ranks):
            turn = range(first, min(first + ranks, len(self.updates)))
            shards = [
                DTensor.from_local(self.updates[i], mesh, bucket.placements[i], shape=shape, stride=_row_major(shape))
                for i, shape in zip(turn, bucket.shapes[first:], strict=False)
            ]
            results = []
            for owner, whole in enumerate([gathered(shard).contiguous() for shard in shards]):
                if owner == rank and whole.numel():
                    orthogonalize_(whole.view(-1, *matrix_shape(whole.shape, self._stacked)), self._dtype, iteration)
                results.append((whole if owner == rank else torch.zeros_like(whole)).view(self._dtype))
            for index, shard, result in zip(turn, shards, results, strict=True):
                sharding.all_reduce(result)
                self.updates[index].view(self._dtype).copy_(local(sharded_like(result, shard)))


def _splitting(sharding: Any) -> list[int]:
    return [index for index, axis in enumerate(sharding.axes) if axis is not None and sharding.mesh.size(index) > 1]


def staging_for(bucket: Bucket, stacked: bool) -> Staging:
    sharding: Any = bucket.sharding
    mesh_dims = [] if sharding is None else _splitting(sharding)
    if all(stacked and sharding.axes[mesh_dim] < -2 for mesh_dim in mesh_dims):
        return Staging(bucket, stacked)
    from torch.distributed.tensor import Shard

    if len(mesh_dims) == 1 and all(type(placements[mesh_dims[0]]) is Shard for placements in bucket.placements):
        return _Exchanged(bucket, stacked, mesh_dims[0])
    return _Gathered(bucket, stacked)
