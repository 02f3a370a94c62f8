"""Cases of the convolutions with an epilogue, and of the frozen bottleneck."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.conv.convolution import api
from torchweld._ops.conv.convolution.bottleneck import FrozenBottleneck
from torchweld._ops.norm.channel_norm.api import FrozenBatchNorm2d


def _filters(make: Maker, *shape: int) -> Tensor:
    """Channels last."""
    values = make(shape[0], *shape[2:], shape[1], std=math.prod(shape[1:]) ** -0.5)
    return values.detach().movedim(-1, 1).requires_grad_()


def _conv_inputs(make: Maker, batch: int, channels: int, *size: int) -> Inputs:
    layer = {"weight": _filters(make, channels, channels, *[3] * len(size)), "bias": make(channels, std=0.5)}
    return {"input": make.image((batch, channels, *size), True), **layer}


def _plain_conv(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = F.conv2d(input, weight, padding=1)  # On a GPU, torch itself adds the bias afterwards.
    return F.relu(out + bias[:, None, None].to(out.dtype))


def _masked_inputs(make: Maker, batch: int, channels: int, length: int) -> Inputs:
    epilogue = {"scale": make(channels, mean=1.0, std=0.2).detach(), "mask": make.chance(0.8, batch, 1, length)}
    return _conv_inputs(make, batch, channels, length) | epilogue


def _plain_masked(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mask: Tensor) -> Tensor:
    out = F.conv1d(input, weight, padding=1)
    return (out * scale[:, None].to(out.dtype) + bias[:, None].to(out.dtype)) * mask


def _residual_inputs(make: Maker, *shape: int) -> Inputs:
    return _conv_inputs(make, *shape) | {"residual": make.image(shape, True)}


def _plain_residual(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    out = F.conv3d(input, weight, padding=1)
    return out + bias[:, None, None, None].to(out.dtype) + residual.to(out.dtype)


def _bottleneck_inputs(make: Maker, batch: int, channels: int, *size: int) -> Inputs:
    block = FrozenBottleneck(channels, channels // 4, channels).to(make.device)
    for buffer in block.buffers():
        buffer.uniform_(0.5, 1.0)
    weights = {name: _filters(make, *weight.shape) for name, weight in block.named_parameters()}
    return {"input": make.image((batch, channels, *size), True), "block": block, **weights}


def _bottleneck(input: Tensor, block: FrozenBottleneck, **weights: Tensor) -> Tensor:
    return torch.func.functional_call(block, weights, (input,))


def _plain_bottleneck(drop: Drop, input: Tensor, block: FrozenBottleneck, **weights: Tensor) -> Tensor:
    def stage(x: Tensor, index: int, norm: FrozenBatchNorm2d) -> Tensor:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        scale, shift = (part.to(x.dtype)[:, None, None] for part in (scale, norm.bias - norm.running_mean * scale))
        return F.conv2d(x, weights[f"conv{index}.weight"], padding=int(index == 2)) * scale + shift

    return F.relu(stage(F.relu(stage(F.relu(stage(input, 1, block.bn1)), 2, block.bn2)), 3, block.bn3) + input)


_conv = functools.partial(api.conv2d, padding=1, activation="relu")
_conv1d = functools.partial(api.conv1d, padding=1)
_conv3d = functools.partial(api.conv3d, padding=1)
# Batch, channels and positions.
CASES = [
    Case("conv1d-scale-mask", _masked_inputs, _conv1d, _plain_masked, [(2, 8, 6), (3, 11, 7)], huge=(40, 64, 512)),
    Case("conv2d-bias-relu", _conv_inputs, _conv, _plain_conv, [(2, 8, 4, 5), (3, 11, 7, 3)], huge=(40, 64, 16, 16)),
    Case(
        "conv3d-residual", _residual_inputs, _conv3d, _plain_residual, [(2, 8, 2, 3, 2), (3, 5, 3, 1, 3)],
        huge=(40, 64, 8, 8, 8),
    ),
]  # fmt: skip
BOTTLENECK = Case("bottleneck", _bottleneck_inputs, _bottleneck, _plain_bottleneck, [])
