"""Ways for ranks in a row to trade their edges. The row's ends get zeros."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._interop import AllGather, Group, SendReceive, Transfer, Transport


class HaloExchanger:
    _transport: Transport

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise ValueError(f"rank_in_group must be a place in ranks {list(ranks)}, got {rank_in_group}")
        self.ranks, self.group_size, self.rank_in_group = list(ranks), len(ranks), rank_in_group
        self.left_zero, self.right_zero = rank_in_group == 0, rank_in_group == len(ranks) - 1
        self.left_rank = -1 if self.left_zero else self.ranks[rank_in_group - 1]
        self.right_rank = -1 if self.right_zero else self.ranks[rank_in_group + 1]
        self.wrap_around_left_rank_in_group = (rank_in_group - 1) % len(ranks)
        self.wrap_around_right_rank_in_group = (rank_in_group + 1) % len(ranks)
        self._addresses = self.ranks  # The ranks' numbers in the transport's group.

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        pairs = itertools.pairwise(self._addresses)
        transfers = [Transfer(*way, range(1)) for pair in pairs for way in (pair, pair[::-1])]
        outgoing = [edge[None] for edge, at_end in ((left, self.left_zero), (right, self.right_zero)) if not at_end]
        incoming = self._transport.move(transfers, outgoing, left[None][:0])
        return (
            torch.zeros_like(right) if self.left_zero else incoming[0][0],
            torch.zeros_like(left) if self.right_zero else incoming[-1][0],
        )

    @torch.no_grad()
    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The left neighbour's right edge and the right neighbour's left edge, also written to any tensors given."""
        halos = self._exchange(left_output_halo, right_output_halo)
        for destination, halo in zip((left_input_halo, right_input_halo), halos, strict=True):
            if destination is not None:
                destination.copy_(halo)
        return halos


class HaloExchangerNoComm(HaloExchanger):
    """Swaps this rank's own edges, to time a model without its traffic."""

    def _exchange(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return right, left


class HaloExchangerSendRecv(HaloExchanger):
    _transport = SendReceive(None)


class HaloExchangerAllGather(HaloExchanger):
    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: Group) -> None:
        super().__init__(ranks, rank_in_group)
        self.comm, self._transport, self._addresses = comm, AllGather(comm), list(range(len(ranks)))


class HaloExchangerPeer(HaloExchangerSendRecv):
    """It sends to its neighbours, and takes nothing from the pool."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM, self.diagnostics = peer_pool, explicit_nhwc, numSM, False


def fill_halos(exchange: Callable[..., Any], padded: Tensor, halo: int, explicit_nhwc: bool, H_split: bool) -> None:
    """Fills the borders of a padded image in place. `exchange` takes the two edges, and then the two borders."""
    image, axis = padded.detach(), (2 if H_split else 3) - explicit_nhwc
    if not 0 < 3 * halo <= (rows := image.shape[axis]):
        raise ValueError(f"a halo of {halo} needs {3 * halo} rows with its padding, got {rows}")
    exchange(*(image.narrow(axis, start, halo) for start in (halo, rows - 2 * halo, 0, rows - halo)))


class HaloPadder:
    """Returns an image with its neighbours' rows around it. The exchange is over when the call returns."""

    def __init__(self, halo_ex: Any) -> None:
        self.halo_ex = halo_ex

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        padded = torch.nn.functional.pad(y, (0, 0) * (H_split + explicit_nhwc) + (half_halo, half_halo))
        exchange = getattr(self.halo_ex, "left_right_halo_exchange", self.halo_ex)
        fill_halos(exchange, padded, half_halo, explicit_nhwc, H_split)
        return padded

    def wait(self) -> None:
        """There is nothing left to wait for."""
