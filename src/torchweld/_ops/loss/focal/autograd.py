"""The focal loss operators and their Function. `real_classes` is 0, or that of `padded.py`."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator()
def focal_forward(
    inputs: Tensor,
    targets: Tensor,
    alpha: float,
    gamma: float,
    smoothing: float,
    ignore_index: int,
    real_classes: int,
    summed: bool,
    dtype: torch.dtype,
) -> Tensor:
    return inputs.new_empty(size=() if summed else inputs.shape, dtype=dtype)


@operator()
def focal_sum_and_slopes(
    inputs: Tensor, targets: Tensor, alpha: float, gamma: float, smoothing: float, ignore_index: int, real_classes: int
) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(size=(), dtype=torch.float32), inputs.new_empty(size=inputs.shape)


@operator()
def focal_backward(
    grad_out: Tensor,
    inputs: Tensor,
    targets: Tensor,
    alpha: float,
    gamma: float,
    smoothing: float,
    ignore_index: int,
    real_classes: int,
) -> Tensor:
    return inputs.new_empty(size=inputs.shape)


class FocalLoss(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, targets: Tensor, options: Any, summed: bool, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(inputs, targets)
        ctx.options = alpha, gamma, smoothing, ignore_index, real_classes = options
        return focal_forward(inputs, targets, alpha, gamma, smoothing, ignore_index, real_classes, summed, dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("focal loss")
        return focal_backward(grad_out, *ctx.saved_tensors, *ctx.options), None, None, None, None
