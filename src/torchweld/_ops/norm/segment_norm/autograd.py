"""The segmented layer norm's operators and Function, on `[samples, features]` or, if `first`, its transpose."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, dtype_of, operator, refuse_double_backward


@operator()
def segment_norm_forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, first: bool, segments: int, eps: float, relu: bool
) -> tuple[Tensor, Tensor]:
    """The output, and each segment's mean, in two parts, and inverse deviation, in the kernel's order."""
    return input.new_empty(input.shape), input.new_empty(input.shape[int(first)], segments, 3, dtype=torch.float32)


@operator()
def segment_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    first: bool,
    segments: int,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    features = input.shape[1 - first]
    grad_weight, grad_bias = (input.new_empty(features, dtype=dtype_of(tensor)) for tensor in (weight, bias))
    return input.new_empty(input.shape), grad_weight, grad_bias


class SegmentNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[bool, int, float, bool]
    ) -> Tensor:
        out, statistics = segment_norm_forward(input, weight, bias, *options)
        ctx.save_for_backward(input, weight, bias, statistics)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("segment_layer_norm")
        grads = segment_norm_backward(grad_out, *ctx.saved_tensors, *ctx.options)
        return *(grad if ctx.needs_input_grad[index] else None for index, grad in enumerate(grads)), None
