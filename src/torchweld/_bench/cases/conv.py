"""Convolutions with an epilogue, and the frozen bottleneck."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional, nn
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._bench.cases.vision import image


def _filters(make: Maker, *shape: int) -> Tensor:
    values = make(*shape, std=(shape[1] * shape[2] * shape[3]) ** -0.5)
    return values.detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def _conv_inputs(make: Maker, batch: int, channels: int, *size: int) -> Inputs:
    layer = {"weight": _filters(make, channels, channels, 3, 3), "bias": make(channels, std=0.5)}
    return {"input": image(make, (batch, channels, *size), True), **layer}


def _plain_conv(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = F.conv2d(input, weight, padding=1)  # On a GPU, torch itself adds the bias afterwards.
    return F.relu(out + bias[:, None, None].to(out.dtype))


class _CudnnFused(torch.autograd.Function):
    """cuDNN's own convolution + bias + ReLU, to which torch gives no backward."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = torch.cudnn_convolution_relu(input, weight, bias, (1, 1), (1, 1), (1, 1), 1)
        ctx.save_for_backward(input, weight, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        input, weight, out = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad_out, out, 0)
        geometry = (1, 1), (1, 1), (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(grad, input, weight, [len(weight)], *geometry, [True] * 3)


def _bottleneck_inputs(make: Maker, batch: int, channels: int, *size: int) -> Inputs:
    block = nn.FrozenBottleneck(channels, channels // 4, channels).to(make.device)
    for buffer in block.buffers():
        buffer.uniform_(0.5, 1.0)
    weights = {name: _filters(make, *weight.shape) for name, weight in block.named_parameters()}
    return {"input": image(make, (batch, channels, *size), True), "block": block, **weights}


def _bottleneck(input: Tensor, block: nn.FrozenBottleneck, **weights: Tensor) -> Tensor:
    return torch.func.functional_call(block, weights, (input,))


def _plain_bottleneck(drop: Drop, input: Tensor, block: nn.FrozenBottleneck, **weights: Tensor) -> Tensor:
    def stage(x: Tensor, index: int, norm: nn.FrozenBatchNorm2d) -> Tensor:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        scale, shift = (part.to(x.dtype)[:, None, None] for part in (scale, norm.bias - norm.running_mean * scale))
        return F.conv2d(x, weights[f"conv{index}.weight"], padding=int(index == 2)) * scale + shift

    return F.relu(stage(F.relu(stage(F.relu(stage(input, 1, block.bn1)), 2, block.bn2)), 3, block.bn3) + input)


_conv = functools.partial(functional.conv2d, padding=1, activation="relu")
CASES = [Case("conv2d-bias-relu", _conv_inputs, _conv, _plain_conv, [(2, 8, 4, 5), (3, 11, 7, 3)])]
BOTTLENECK = Case("bottleneck", _bottleneck_inputs, _bottleneck, _plain_bottleneck, [])
BENCHMARKS = [
    op_benchmark(
        "conv-bias-relu", "3 x 3 convolution, bias and ReLU, 64 x 256 x 56 x 56, channels-last", CASES[0],
        (64, 256, 56, 56), {"cudnn": lambda input, weight, bias: _CudnnFused.apply(input, weight, bias)},
    ),
    op_benchmark(
        "bottleneck", "ResNet bottleneck with frozen norms, 16 x 256 x 200 x 304, channels-last",
        BOTTLENECK, (16, 256, 200, 304), {},
    ),
]  # fmt: skip
