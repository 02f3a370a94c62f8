"""Convolutions with their epilogue, for tracers, TorchScript and exporters."""

# `BroadcastingList` is how TorchScript takes one integer or several.
# mypy: disable-error-code="valid-type"

import torch.nn.functional as F
from torch import Tensor
from torch._jit_internal import BroadcastingList1, BroadcastingList2, BroadcastingList3  # type: ignore[attr-defined]

from torchweld._core.portable import activate, like, optional_like, recordable
from torchweld._ops.norm.channel_norm.portable import per_channel


@recordable
def epilogue(out: Tensor, residual: Tensor | None, mask: Tensor | None, activation: str) -> Tensor:
    if residual is not None:
        out = out + like(residual, out)
    if mask is not None:
        out = out.masked_fill(mask == 0, 0.0)
    return activate(out, activation)


def _inner_bias(bias: Tensor | None, scale: Tensor | None, weight: Tensor) -> Tensor | None:
    """The bias that the convolution adds itself. After a scale, `_scaled` does."""
    return optional_like(bias, weight) if scale is None else None


def _scaled(out: Tensor, scale: Tensor | None, bias: Tensor | None, dims: int) -> Tensor:
    if scale is None:
        return out
    scaled = out * per_channel(scale, dims)
    return like(scaled if bias is None else scaled + per_channel(bias, dims), out)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList1[int] = 1,
    padding: BroadcastingList1[int] = 0,
    dilation: BroadcastingList1[int] = 1,
    groups: int = 1,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    out = F.conv1d(input, weight, _inner_bias(bias, scale, weight), stride, padding, dilation, groups)
    return epilogue(_scaled(out, scale, bias, 1), residual, mask, activation)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList2[int] = 1,
    padding: BroadcastingList2[int] = 0,
    dilation: BroadcastingList2[int] = 1,
    groups: int = 1,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    out = F.conv2d(input, weight, _inner_bias(bias, scale, weight), stride, padding, dilation, groups)
    return epilogue(_scaled(out, scale, bias, 2), residual, mask, activation)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: BroadcastingList3[int] = 1,
    padding: BroadcastingList3[int] = 0,
    dilation: BroadcastingList3[int] = 1,
    groups: int = 1,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    mask: Tensor | None = None,
    activation: str = "identity",
) -> Tensor:
    out = F.conv3d(input, weight, _inner_bias(bias, scale, weight), stride, padding, dilation, groups)
    return epilogue(_scaled(out, scale, bias, 3), residual, mask, activation)
