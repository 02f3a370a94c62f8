"""`GroupBatchNorm2d`."""

from apex.parallel import SyncBatchNorm, create_syncbn_process_group


class GroupBatchNorm2d(SyncBatchNorm):
    """Statistics are shared by runs of `group_size` ranks."""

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
