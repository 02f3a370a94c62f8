"""Pads a rank's slice of a tensor with the rows of its neighbours."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_choice
from torchweld._core.collectives import Group, check_rank_sizes, place_in
from torchweld._core.library import Function, refuse_double_backward
from torchweld._distributed.transports import TRANSPORTS, Transfer, Transport


@functools.lru_cache(maxsize=256)
def _plan(sizes: tuple[int, ...], before: int, after: int) -> Sequence[Transfer]:
    """A halo reaches past a neighbour that has too few rows."""
    spans = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    transfers = (
        Transfer(source, destination, range(max(first, start - before), min(last, stop + after)))
        for destination, (start, stop) in enumerate(spans)
        for source, (first, last) in enumerate(spans)
        if source != destination
    )
    return [transfer for transfer in transfers if transfer.rows]


def _rows(tensor: Tensor, dim: int, origin: int, transfer: Transfer) -> Tensor:
    return tensor.narrow(dim, transfer.rows.start - origin, len(transfer.rows)).movedim(dim, 0)


def _add_across(
    transport: Transport,
    transfers: Sequence[Transfer],
    dim: int,
    source: tuple[Tensor, int],
    destination: tuple[Tensor, int],
) -> None:
    """Each tensor comes with the place of its first row in the whole."""
    rank = dist.get_rank(transport.group)
    outgoing = [_rows(source[0], dim, source[1], transfer) for transfer in transfers if transfer.source == rank]
    incoming = transport.move(transfers, outgoing, source[0].movedim(dim, 0)[:0])
    for transfer, rows in zip((move for move in transfers if move.destination == rank), incoming, strict=True):
        _rows(destination[0], dim, destination[1], transfer).add_(rows)


class _Exchange(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, transport: Transport, sizes: Sequence[int], dim: int, halo: tuple[int, int]
    ) -> Tensor:
        start, transfers = sum(sizes[: dist.get_rank(transport.group)]), _plan(tuple(sizes), *halo)
        ctx.layout = transport, transfers, dim, start, halo[0], input.shape[dim]
        out = F.pad(input, (0, 0) * (input.dim() - 1 - dim) + halo)
        _add_across(transport, transfers, dim, (input, start), (out, start - halo[0]))
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("halo exchange")
        transport, transfers, dim, start, before, size = ctx.layout
        grad = grad_out.narrow(dim, before, size).clone()
        returns = [Transfer(destination, source, rows) for source, destination, rows in transfers]
        _add_across(transport, returns, dim, (grad_out, start - before), (grad, start))
        return grad, None, None, None, None


class HaloExchange(torch.nn.Module):
    """Pads a rank's slice of a tensor with its neighbours' rows, differentiably.

    The tensor is split along one axis over a group's ranks, in their order. Its two ends get zeros.

    Args:
        process_group: The ranks that share the tensor; by default, all.
        method: "send" to neighbours, "all_gather", or "peer" through the GPU memory of one machine.
    """

    def __init__(self, process_group: Group = None, method: str = "send") -> None:
        check_choice("method", method, TRANSPORTS)
        super().__init__()
        self.process_group, self.method, self._transport = process_group, method, TRANSPORTS[method](process_group)

    def forward(
        self, input: Tensor, halo: int | tuple[int, int] = 1, dim: int = 2, *, sizes: Sequence[int] | None = None
    ) -> Tensor:
        """This rank's slice with its halo. Every rank of the group must call it.

        Args:
            input: This rank's slice.
            halo: How many rows to add on each side, or `(before, after)`.
            dim: The axis along which the tensor is split.
            sizes: Every rank's rows. It is needed only where some rank has fewer rows than the halo.
        """
        _, ranks = place_in(self.process_group)
        halo = (halo, halo) if isinstance(halo, int) else (halo[0], halo[1])
        if min(halo) < 0:
            raise ValueError(f"halo must not be negative, got {halo}")
        if not -input.dim() <= dim < input.dim():
            raise ValueError(f"dim must be an axis of shape {tuple(input.shape)}, got {dim}")
        own = input.shape[dim]
        if sizes is None and own < max(halo):
            raise ValueError(f"this rank's {own} rows are fewer than the halo of {max(halo)}: give every rank's sizes")
        if sizes is not None:
            check_rank_sizes("sizes", sizes, own, self.process_group)
        return _Exchange.apply(input, self._transport, sizes or [own] * ranks, dim % input.dim(), halo)

    def extra_repr(self) -> str:
        return f"method={self.method!r}"
