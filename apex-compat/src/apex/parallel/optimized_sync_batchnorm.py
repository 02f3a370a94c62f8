"""Batch norm with statistics over ranks."""

from torch import Tensor

from torchweld import nn
from torchweld._interop import Group, move_axis, run_batch_norm


class SyncBatchNorm(nn.SyncBatchNorm):
    """`relu(norm(input) + z)`, with the ReLU if `fuse_relu`. With `channel_last`, the shape ends in channels."""

    _over_any_ranks = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
        *,
        activation: str = "identity",
    ) -> None:
        activation = "relu" if fuse_relu else activation
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group, activation=activation)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def _specify_process_group(self, process_group: Group) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:  # type: ignore[override]
        if self.channel_last:
            input, z = move_axis(input, -1, 1), None if z is None else move_axis(z, -1, 1)
        if self._over_any_ranks:
            out = super().forward(input, residual=z)
        else:
            out = run_batch_norm(self, input, z, self.activation)
        return move_axis(out, 1, -1) if self.channel_last else out
