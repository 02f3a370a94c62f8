"""The ResNet bottleneck with frozen batch norms, as detectors use it."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.modules import is_unobserved
from torchweld._core.portable import is_known, like, refuse_scripting
from torchweld._core.precision import cast, upcast
from torchweld._ops.conv.convolution.api import Conv2d, conv2d
from torchweld._ops.conv.convolution.pointwise import convolve_with_passthrough, is_pointwise, is_product
from torchweld._ops.norm.channel_norm.api import FrozenBatchNorm2d


def _pointwise(in_channels: int, out_channels: int, stride: int, place: dict[str, Any]) -> torch.nn.Conv2d:
    """With a stride, torch's own layer can meet the fault that `_core.convolution` avoids."""
    return (torch.nn.Conv2d if stride == 1 else Conv2d)(in_channels, out_channels, 1, stride, bias=False, **place)


class FrozenBottleneck(torch.nn.Module):
    """A ResNet bottleneck with frozen batch norms. It loads the state of torchvision's `Bottleneck`.

    Each convolution is followed by one pass. The shortcut has a convolution if the stride or the channels call for one.

    Args:
        in_channels: The input's channels.
        bottleneck_channels: Those of the 3 x 3 convolution.
        out_channels: The output's.
        stride: The block's stride.
        groups: The 3 x 3 convolution's groups.
        dilation: The 3 x 3 convolution's dilation.
        stride_first: Put the stride on the first 1 x 1 convolution, as Caffe's ResNets have it, not on the 3 x 3.
        eps: That of the norms.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        groups: int = 1,
        dilation: int = 1,
        *,
        stride_first: bool = False,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        inner, strides = bottleneck_channels, (stride, 1) if stride_first else (1, stride)
        self.conv1 = _pointwise(in_channels, inner, strides[0], place)
        self.bn1 = FrozenBatchNorm2d(inner, eps, activation="relu", **place)
        self.conv2 = torch.nn.Conv2d(inner, inner, 3, strides[1], dilation, dilation, groups, bias=False, **place)
        self.bn2 = FrozenBatchNorm2d(inner, eps, activation="relu", **place)
        self.conv3 = torch.nn.Conv2d(inner, out_channels, 1, bias=False, **place)
        self.bn3 = FrozenBatchNorm2d(out_channels, eps, activation="relu", **place)
        self.downsample = None
        if stride != 1 or in_channels != out_channels:
            shortcut = _pointwise(in_channels, out_channels, stride, place)
            self.downsample = torch.nn.Sequential(shortcut, FrozenBatchNorm2d(out_channels, eps, **place))

    def _check(self, input: Tensor) -> None:
        if is_known(input) and (input.dim() != 4 or input.shape[1] != self.conv1.in_channels):
            raise ValueError(
                f"input must be [batch, {self.conv1.in_channels}, height, width], got shape {tuple(input.shape)}"
            )

    def _takes_shortcuts(self, input: Tensor) -> bool:
        """They bypass three children, which must then be as they were built."""
        first, last, norm = self.conv1, self.conv3, self.bn3
        if self.downsample is not None or not all(type(conv) is torch.nn.Conv2d for conv in (first, last)):
            return False
        if not (is_product(first, input) and is_pointwise(last) and last.bias is None and is_unobserved(last)):
            return False
        return type(norm) is FrozenBatchNorm2d and norm.activation == "relu" and is_unobserved(norm)

    def _filters(self, conv: Any) -> Tensor:
        """In torch's shape. A subclass that stores them otherwise overrides this, `_convolve` and `_shortcut`."""
        return conv.weight

    def _convolve(self, conv: Any, input: Tensor) -> Tensor:
        return conv(input)

    def _shortcut(self, input: Tensor) -> Tensor:
        return input if self.downsample is None else self.downsample(input)

    def _middle(self, hidden: Tensor) -> Tensor:
        return self.bn2(self._convolve(self.conv2, self.bn1(hidden)))

    def __prepare_scriptable__(self) -> "FrozenBottleneck":
        """A script calls the children directly, so it would lose what a subclass does between them."""
        steps = "_filters", "_convolve", "_shortcut", "_middle"
        if any(getattr(type(self), step) is not getattr(FrozenBottleneck, step) for step in steps):
            refuse_scripting(self)
        return self

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            hidden = self.conv3(self.bn2(self.conv2(self.bn1(self.conv1(input)))))
            shortcut = input if self.downsample is None else self.downsample(input)
            return self.bn3(hidden, residual=like(shortcut, hidden))
        self._check(input)
        if not self._takes_shortcuts(input):
            hidden = self._convolve(self.conv3, self._middle(self._convolve(self.conv1, input)))
            return self.bn3(hidden, residual=like(self._shortcut(input), hidden))
        hidden, residual = convolve_with_passthrough(self.conv1, input)
        # With the last scale in the filters, one gradient serves both the convolution and the residual.
        norm, filters = self.bn3, self._filters(self.conv3)
        scale = norm.weight * (upcast(norm.running_var) + norm.eps).rsqrt()
        filters, shift = cast(filters * scale.view(-1, 1, 1, 1), input.dtype), norm.bias - norm.running_mean * scale
        return conv2d(self._middle(hidden), filters, shift, residual=residual, activation="relu")
