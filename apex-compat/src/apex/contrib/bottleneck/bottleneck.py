"""The stride is on the first 1 x 1 convolution, and the frozen norms have no eps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._interop import convolve, move_axis, refuse_double_backward
from torchweld.nn import FrozenBottleneck


class Bottleneck(FrozenBottleneck):
    """With `explicit_nhwc`, the input's and the weights' shapes end in channels. `use_cudnn` changes nothing."""

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
    ) -> None:
        if norm_func is not None:
            raise RuntimeError("norm_func is not supported: the norms are frozen batch norms")
        sizes = in_channels, bottleneck_channels, out_channels
        super().__init__(*sizes, stride, groups, dilation, stride_first=True, eps=0.0)
        self.stride, self.use_cudnn, self.explicit_nhwc = stride, use_cudnn, explicit_nhwc
        for weight in self.parameters():
            torch.nn.init.kaiming_uniform_(weight, a=1)
            if explicit_nhwc:
                weight.data = weight.data.movedim(1, -1).contiguous()

    def get_scale_bias_callable(self) -> Callable[[], None]:
        """Every forward reads the norms' buffers, so there is nothing to refresh."""
        return lambda: None

    def _filters(self, conv: Any) -> Tensor:
        return move_axis(conv.weight, -1, 1) if self.explicit_nhwc else conv.weight

    def _convolve(self, conv: Any, input: Tensor, padding: Any = None) -> Tensor:
        if padding is None and not self.explicit_nhwc:
            return conv(input)
        geometry = conv.stride, padding or conv.padding, conv.dilation, conv.groups
        return convolve(input, self._filters(conv), None, *geometry)

    def _shortcut(self, input: Tensor) -> Tensor:
        if self.downsample is None or not self.explicit_nhwc:
            return super()._shortcut(input)
        return self.downsample[1](self._convolve(self.downsample[0], input))

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return move_axis(super().forward(move_axis(x, -1, 1)), 1, -1) if self.explicit_nhwc else super().forward(x)


class _WithHalos(torch.autograd.Function):
    """Pads the height with the neighbours' rows, through any object with Apex's exchange method."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, exchanger: Any, halo: int) -> Tensor:
        ctx.exchanger, ctx.halo = exchanger, halo
        out = F.pad(input, (0, 0, halo, halo))
        exchanger.left_right_halo_exchange(input[:, :, :halo], input[:, :, -halo:], out[:, :, :halo], out[:, :, -halo:])
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward("halo exchange")
        halo = ctx.halo
        above, below = ctx.exchanger.left_right_halo_exchange(grad_out[:, :, :halo], grad_out[:, :, -halo:])
        grad = grad_out[:, :, halo:-halo].clone()
        grad[:, :, :halo] += above
        grad[:, :, -halo:] += below
        return grad, None, None


class SpatialBottleneck(Bottleneck):
    """`spatial_parallel_args` are the group's size, this rank's place, a communicator, the exchanger and two knobs."""

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        norm_func: None = None,
        use_cudnn: bool = False,
        explicit_nhwc: bool = False,
        spatial_parallel_args: Sequence[Any] | None = None,
    ) -> None:
        sizes = in_channels, bottleneck_channels, out_channels
        super().__init__(*sizes, stride, groups, dilation, norm_func, use_cudnn, explicit_nhwc)
        self.spatial_parallel_args = spatial_parallel_args or (1, 0, None, None, 0, False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        (ranks, rank, *_), rows = self.spatial_parallel_args, x.shape[1 if self.explicit_nhwc else 2]
        if rows % self.stride and rank < ranks - 1:
            raise ValueError(f"this rank's {rows} rows must be a multiple of the stride {self.stride}")
        return super().forward(x)

    def _middle(self, hidden: Tensor) -> Tensor:
        ranks, _, _, exchanger, *_ = self.spatial_parallel_args
        if ranks == 1:
            return super()._middle(hidden)
        halo = self.conv2.dilation[0]
        if hidden.shape[2] < halo:
            raise ValueError(f"this rank's {hidden.shape[2]} rows are fewer than the halo of {halo}")
        return self.bn2(self._convolve(self.conv2, _WithHalos.apply(self.bn1(hidden), exchanger, halo), (0, halo)))
