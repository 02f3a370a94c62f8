"""The cross entropy operators and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator()
def cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Per position: the loss, its share in a mean, and the largest logit with the log-sum-exp above it."""
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    return losses, torch.empty_like(losses), losses.new_empty(*target.shape, 2)


@operator()
def cross_entropy_backward(
    grad_losses: Tensor,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
) -> Tensor:
    return logits.new_empty(logits.shape)


class CrossEntropy(Function):
    """`reference.cross_entropy` on the kernels."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
        softcap: float,
        z_loss: float,
    ) -> tuple[Tensor, Tensor]:
        ctx.options = ignore_index, smoothing, softcap, z_loss
        losses, shares, statistics = cross_entropy_forward(logits, target, weight, *ctx.options)
        ctx.save_for_backward(statistics, logits, target, weight)
        ctx.mark_non_differentiable(shares)
        return losses, shares

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _grad_shares: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("cross_entropy")
        grad = cross_entropy_backward(grad_losses, *ctx.saved_tensors, *ctx.options)
        return grad, None, None, None, None, None, None
