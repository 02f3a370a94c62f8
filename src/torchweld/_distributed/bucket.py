"""Parameters whose gradients share one reduce-scatter, and whose new values share one all-gather."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import chunk_of
from torchweld._core.precision import compute_dtype
from torchweld._core.sharding import local
from torchweld._core.versions import all_gather_single, interleave_chunks, reduce_scatter_single

_ALIGNMENT = 8  # Elements. The optimizer's kernels take wide loads only from aligned tensors.


def own_rows(param: Tensor, mesh: Any) -> range:
    """This rank's rows of a parameter. The mesh's last dimension is that of the shards."""
    return chunk_of(len(param), mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1))


def as_shard(values: Tensor, param: Tensor, mesh: Any) -> Tensor:
    """The start of flat `values` as this rank's rows of a DTensor of the parameter's shape, split as FSDP2 would."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if param.dim() == 0:  # Every rank steps a scalar.
        return DTensor.from_local(values[0], mesh, [Replicate()] * mesh.ndim)
    whole = torch.empty(param.shape, device="meta")
    rows = len(own_rows(param, mesh))
    own = values[: rows * math.prod(whole.shape[1:])].view(rows, *whole.shape[1:])
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(own, mesh, placements, shape=whole.shape, stride=whole.stride())


class Bucket:
    """A rank's row holds its chunk of each parameter, padded alike on every rank.

    A row of gradients ends in one mark for each parameter, which is nonzero if any rank had that gradient.
    """

    def __init__(self, params: Sequence[Tensor], mesh: Any, reduce_dtype: torch.dtype | None) -> None:
        self.params, self._mesh, self._group = params, mesh, mesh.get_group(mesh.ndim - 1)
        self._ranks = mesh.size(mesh.ndim - 1)
        self._own_rows = [own_rows(param, mesh) if param.dim() else None for param in params]
        first = params[0]
        self._reduce_dtype = reduce_dtype or first.dtype
        rows = [len(torch.atleast_1d(param)) for param in params]
        self._widths = [
            -(-count // self._ranks) * (param.numel() // count) for count, param in zip(rows, params, strict=True)
        ]
        self._gaps = [-width % _ALIGNMENT for width in self._widths]
        spans = [width + gap for width, gap in zip(self._widths, self._gaps, strict=True)]
        self._weights = first.new_zeros(sum(spans))
        self._sums = first.new_zeros(sum(spans) + len(params), dtype=compute_dtype(first.dtype))
        self.shards, self._grads = (
            [as_shard(part, param, mesh) for part, param in zip(flat.split(spans), params, strict=True)]
            for flat in (self._weights, self._sums[: sum(spans)])
        )
        self._in_flight: tuple[Any, Tensor] | None = None
        self.clear()

    def clear(self) -> None:
        self.collect()
        self._seen = [False] * len(self.params)
        self._fresh, self.summed_over_replicas = True, False

    @property
    def holds_gradients(self) -> bool:
        return self._in_flight is not None or not self._fresh

    def fits_its_parameters(self) -> bool:
        dtype, device = self._weights.dtype, self._weights.device
        return all(param.dtype is dtype and param.device == device for param in self.params)

    def scatter_gradients(self) -> None:
        """Takes the parameters' gradients from them, and starts to sum them over the ranks."""
        self.collect()
        if self.summed_over_replicas:  # More gradients follow a norm. The replicas will be summed again.
            self._sums.div_(self._mesh.size(0))
            self.summed_over_replicas = False
        present = [param.grad is not None for param in self.params]
        zeros, pieces = self._weights.new_zeros(self._ranks * _ALIGNMENT), []
        for param, gap in zip(self.params, self._gaps, strict=True):
            grad = torch.zeros_like(param) if param.grad is None else param.grad
            if grad.layout != torch.strided:
                raise RuntimeError("the sharded optimizers do not take sparse gradients")
            pieces += [
                (grad if grad.dim() else grad.expand(self._ranks)).to(param.dtype),
                *[zeros[: self._ranks * gap]] * bool(gap),
            ]
        marks = zeros.new_ones(self._ranks, len(present))
        for index in range(len(present)) if not all(present) else ():
            marks[:, index] = present[index]
        rows = zeros.new_empty(self._ranks, len(self._sums), dtype=self._reduce_dtype)
        interleave_chunks([*pieces, marks], rows)
        for param in self.params:
            param.grad = None
        self._seen = [before or now for before, now in zip(self._seen, present, strict=True)]
        row = rows.new_empty(rows.shape[1])
        self._in_flight = reduce_scatter_single(row, rows.view(-1), group=self._group, async_op=True), row

    def collect(self) -> None:
        """Adds what `scatter_gradients` started to the shard's sums, and frees its buffers."""
        if self._in_flight is None:
            return
        (work, row), self._in_flight = self._in_flight, None
        work.wait()
        if self._fresh:
            self._sums.copy_(row).div_(self._mesh.size())
        else:
            self._sums.add_(row, alpha=1 / self._mesh.size())
        self._fresh = False

    def sum_over_replicas(self) -> Any:
        self.collect()
        self.summed_over_replicas = True
        return dist.all_reduce(self._sums, group=self._mesh.get_group(0), async_op=True)

    def gradients(self) -> list[Tensor | None]:
        """Only a rank that lacked a gradient must read the marks, which syncs."""
        self.collect()
        marks = self._seen if all(self._seen) else self._sums[-len(self.params) :].tolist()
        return [grad if mark else None for grad, mark in zip(self._grads, marks, strict=True)]

    def read_weights(self) -> None:
        """On every step, since the model may have been loaded or changed since the last."""
        pairs = zip(self.params, self._own_rows, strict=True)
        sources = [param if rows is None else param[rows.start : rows.stop] for param, rows in pairs]
        torch._foreach_copy_(list(map(local, self.shards)), sources)

    def start_gathering(self) -> tuple[Any, Tensor]:
        rows = self._weights.new_empty(self._ranks, len(self._weights))
        return all_gather_single(rows.view(-1), self._weights, self._group, async_op=True), rows

    def write_weights(self, work: Any, rows: Tensor) -> None:
        """Parameters that split evenly are written in one launch. The others go through a copy."""
        work.wait()
        direct = [
            param.is_contiguous() and param.numel() == self._ranks * width
            for param, width in zip(self.params, self._widths, strict=True)
        ]
        outs = [
            param.view(self._ranks, width) if fits else rows.new_empty(self._ranks, width)
            for param, width, fits in zip(self.params, self._widths, direct, strict=True)
        ]
        gaps = (rows.new_empty(self._ranks, gap) for gap in self._gaps)
        pieces = [piece for piece in itertools.chain.from_iterable(zip(outs, gaps, strict=True)) if piece.numel()]
        torch.split_with_sizes_copy(rows, [piece.shape[1] for piece in pieces], 1, out=pieces)
        for param, out, fits in zip(self.params, outs, direct, strict=True):
            if not fits:
                param.copy_(out.view(-1)[: param.numel()].view(param.shape))
        torch.autograd.graph.increment_version(self.params)
