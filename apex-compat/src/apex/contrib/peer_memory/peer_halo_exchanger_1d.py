"""`PeerHaloExchanger1d`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex.contrib.bottleneck.halo_exchangers import HaloExchangerSendRecv, fill_halos


class PeerHaloExchanger1d:
    """Fills the borders of a tensor that is padded already, in place. It sends, and takes nothing from the pool."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, half_halo: int) -> None:
        row = self._exchanger = HaloExchangerSendRecv(ranks, rank_in_group)
        self.peer_pool, self.half_halo = peer_pool, half_halo
        self.ranks, self.peer_rank, self.peer_group_size = row.ranks, rank_in_group, row.group_size
        self.low_neighbor, self.high_neighbor = row.wrap_around_left_rank_in_group, row.wrap_around_right_rank_in_group
        self.low_zero, self.high_zero = row.left_zero, row.right_zero

    def __call__(
        self, y: Tensor, H_split: bool = True, explicit_nhwc: bool = False, numSM: int = 0, diagnostics: bool = False
    ) -> None:
        fill_halos(self._exchanger.left_right_halo_exchange, y, self.half_halo, explicit_nhwc, H_split)
