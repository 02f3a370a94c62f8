"""`PeerHaloExchanger1d`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from apex.contrib.bottleneck.halo_exchangers import HaloExchangerSendRecv


class PeerHaloExchanger1d:
    """Fills the borders of a tensor that is padded already, in place. It sends, and takes nothing from the pool."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, peer_pool: Any, half_halo: int) -> None:
        self._exchanger, self.half_halo = HaloExchangerSendRecv(ranks, rank_in_group), half_halo

    def __call__(
        self, y: Tensor, H_split: bool = True, explicit_nhwc: bool = False, numSM: int = 0, diagnostics: bool = False
    ) -> None:
        halo, rows = self.half_halo, y.detach().movedim((2 if H_split else 3) - explicit_nhwc, 0)
        if not 0 < 3 * halo <= len(rows):
            raise ValueError(f"a halo of {halo} needs {3 * halo} rows with its padding, got {len(rows)}")
        edges = rows[halo : 2 * halo], rows[-2 * halo : -halo]
        self._exchanger.left_right_halo_exchange(*edges, rows[:halo], rows[-halo:])
