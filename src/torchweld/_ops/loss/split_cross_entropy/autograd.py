"""The operator and the Function of cross entropy over split classes."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.collectives import Group
from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.loss.cross_entropy.autograd import cross_entropy_forward
from torchweld._ops.loss.split_cross_entropy import reference
from torchweld._ops.loss.split_cross_entropy.reference import Options, Report


@operator()
def split_loss_backward(
    grad_losses: Tensor,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    *,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
    first_class: int,
    num_classes: int,
) -> Tensor:
    return logits.new_empty(logits.shape)


def _report(logits: Tensor, target: Tensor, own_weight: Tensor | None, options: Options) -> Report:
    """From the forward kernel with a placeholder label. Smoothed fully, its loss is these classes' mean -log p."""
    classes, placeholder = logits.shape[1], (target == options.ignore_index).long().neg()[:, None]
    smoothed_loss, _, statistics = cross_entropy_forward(
        logits[..., None], placeholder, own_weight, -1, float(options.smoothing > 0), options.softcap, 0.0
    )
    peak, log_total = statistics[:, 0].unbind(1)
    mass = torch.full_like(peak, classes) if own_weight is None else own_weight.float().sum().expand_as(peak)
    spread = mass * log_total - classes * smoothed_loss[:, 0]
    return Report(peak, log_total.exp(), *reference.pick(logits, target, options), mass, spread)


class SplitCrossEntropy(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        own_weight: Tensor | None,
        options: Options,
        group: Group,
    ) -> tuple[Tensor, Tensor]:
        losses, shares, statistics = reference.merge(
            _report(logits, target, own_weight, options), target, weight, options, group
        )
        ctx.save_for_backward(statistics, logits, target, weight)
        ctx.options = options
        ctx.mark_non_differentiable(shares)
        return losses, shares

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor, _grad_shares: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("vocab_parallel_cross_entropy")
        statistics, logits, target, weight = ctx.saved_tensors
        options: Options = ctx.options
        grad = split_loss_backward(
            grad_losses, statistics, logits[..., None], target[:, None], weight,
            ignore_index=options.ignore_index, smoothing=options.smoothing, softcap=options.softcap,
            z_loss=options.z_loss, first_class=options.first_class, num_classes=options.num_classes,
        )  # fmt: skip
        return grad[..., 0], None, None, None, None, None
