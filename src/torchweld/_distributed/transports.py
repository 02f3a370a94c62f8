"""Three ways to move a few rows between ranks. Every rank knows the whole list of transfers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import Group, count_transfer, stacked_over_ranks


class Transfer(NamedTuple):
    source: int
    destination: int
    rows: range  # Counted through the whole tensor.


class Transport:
    def __init__(self, group: Group) -> None:
        self.group = group

    def move(self, transfers: Sequence[Transfer], outgoing: list[Tensor], no_rows: Tensor) -> list[Tensor]:
        """Takes the rows that this rank sends and returns those that it gets, both in the order of `transfers`.

        `no_rows` is an empty tensor with the rows' shape, dtype and device.
        """
        raise NotImplementedError


class SendReceive(Transport):
    def move(self, transfers: Sequence[Transfer], outgoing: list[Tensor], no_rows: Tensor) -> list[Tensor]:
        rank = dist.get_rank(self.group)
        device = "cpu" if dist.get_backend(self.group) == "gloo" else no_rows.device  # Gloo sends only from the host.
        sends, receives = (
            [move for move in transfers if move.source == rank],
            [move for move in transfers if move.destination == rank],
        )
        incoming = [no_rows.new_empty(len(move.rows), *no_rows.shape[1:], device=device) for move in receives]
        operations = [
            dist.P2POp(dist.isend, rows.to(device).contiguous(), group=self.group, group_peer=move.destination)
            for move, rows in zip(sends, outgoing, strict=True)
        ] + [
            dist.P2POp(dist.irecv, rows, group=self.group, group_peer=move.source)
            for move, rows in zip(receives, incoming, strict=True)
        ]
        count_transfer()
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return [rows.to(no_rows.device) for rows in incoming]


class AllGather(Transport):
    """Each rank lays what it sends end to end in a mailbox, where the others find theirs."""

    def move(self, transfers: Sequence[Transfer], outgoing: list[Tensor], no_rows: Tensor) -> list[Tensor]:
        rank, filled, wanted = dist.get_rank(self.group), [0] * dist.get_world_size(self.group), []
        for source, destination, rows in transfers:
            if destination == rank:
                wanted.append((source, slice(filled[source], filled[source] + len(rows))))
            filled[source] += len(rows)
        if not transfers:
            return []
        spare = no_rows.new_zeros(max(filled) - filled[rank], *no_rows.shape[1:])
        return self._read(torch.cat([*outgoing, spare]), wanted)

    def _read(self, mailbox: Tensor, wanted: list[tuple[int, slice]]) -> list[Tensor]:
        mailboxes = stacked_over_ranks(mailbox, self.group)
        return [mailboxes[place] for place in wanted]


class PeerMemory(AllGather):
    """The mailboxes are in symmetric memory, and a rank reads only the rows that are meant for it."""

    _memory: Tensor | None = None
    _peers: Any = None

    def _read(self, mailbox: Tensor, wanted: list[tuple[int, slice]]) -> list[Tensor]:
        if not mailbox.is_cuda:
            raise ValueError(f"method 'peer' needs GPU tensors, got one on {mailbox.device}; use 'send'")
        from torch.distributed import _symmetric_memory as symmetric

        if self._memory is None or len(self._memory) < mailbox.nbytes:
            size = 2 ** math.ceil(math.log2(max(mailbox.nbytes, 2**16)))
            self._memory = symmetric.empty(size, dtype=torch.uint8, device=mailbox.device)
            group: Any = self.group or dist.group.WORLD
            self._peers = symmetric.rendezvous(self._memory, group)
        self._peers.get_buffer(self._peers.rank, mailbox.shape, mailbox.dtype).copy_(mailbox)
        count_transfer()
        self._peers.barrier(0)
        incoming = [
            self._peers.get_buffer(source, mailbox.shape, mailbox.dtype)[rows].clone() for source, rows in wanted
        ]
        self._peers.barrier(1)  # No rank refills its mailbox before all have read it.
        return incoming


TRANSPORTS = {"send": SendReceive, "all_gather": AllGather, "peer": PeerMemory}
