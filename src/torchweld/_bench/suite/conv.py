"""Benchmarks of convolutions and pooling, and their peers."""

from typing import Any

import torch
from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES
from torchweld._ops.conv.convolution.cases import BOTTLENECK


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


BENCHMARKS = [
    op_benchmark(
        "conv-bias-relu", "3 x 3 convolution, bias and ReLU, 64 x 256 x 56 x 56, channels-last",
        CASES["conv2d-bias-relu"], (64, 256, 56, 56),
        {"cudnn": lambda input, weight, bias: _CudnnFused.apply(input, weight, bias)},
    ),
    op_benchmark(
        "bottleneck", "ResNet bottleneck with frozen norms, 16 x 256 x 200 x 304, channels-last",
        BOTTLENECK, (16, 256, 200, 304), {},
    ),
    op_benchmark(
        "max-pool", "3 x 3 max pooling of stride 2, 256 x 64 x 112 x 112, channels-last",
        CASES["max_pool"], (256, 64, 112, 112), {}, bytes=256 * 64 * (4 * 112 * 112 + 6 * 56 * 56),
    ),
    op_benchmark(
        "depthwise", "7 x 7 depthwise convolution and bias, 128 x 96 x 56 x 56, channels-last; eager is cuDNN",
        CASES["depthwise_conv2d"], (128, 96, 56, 56, 7), {},
    ),
]  # fmt: skip
