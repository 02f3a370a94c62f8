"""`GroupBatchNorm2d`."""

from torch import Tensor

from apex.parallel import SyncBatchNorm, create_syncbn_process_group
from torchweld._interop import autocast_dtype, has_ranks, place_in


class GroupBatchNorm2d(SyncBatchNorm):
    """Statistics are shared by runs of `group_size` ranks. Under autocast, the input is cast to its dtype."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        group = None if group_size == 1 else create_syncbn_process_group(group_size)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, group)
        self.group_size, self._over_any_ranks = group_size, group_size != 1
        self.group_id, self.group_rank = divmod(place_in(None)[0] if has_ranks() else 0, max(group_size, 1))

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if (dtype := autocast_dtype(input)) is not None:
            input, z = input.to(dtype), None if z is None else z.to(dtype)
        return super().forward(input, z)
