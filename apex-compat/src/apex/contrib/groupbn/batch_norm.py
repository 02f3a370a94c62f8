"""`BatchNorm2d_NHWC`."""

from apex.parallel import SyncBatchNorm, create_syncbn_process_group


class BatchNorm2d_NHWC(SyncBatchNorm):
    """Statistics are shared by runs of `bn_group` ranks. With `torch_channels_last`, the shape is torch's."""

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
        *,
        torch_channels_last: bool = False,
    ) -> None:
        group = None if bn_group == 1 else create_syncbn_process_group(bn_group)
        super().__init__(num_features, process_group=group, channel_last=not torch_channels_last, fuse_relu=fuse_relu)
        self.bn_group, self._over_any_ranks = bn_group, bn_group != 1
        self.max_cta_per_sm, self.cta_launch_margin, self.multi_stream = max_cta_per_sm, cta_launch_margin, multi_stream
