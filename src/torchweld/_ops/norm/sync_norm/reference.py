"""Batch statistics over ranks in plain torch. A rank's report is its means, its variances and its count, end to end."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import Group, stacked_over_ranks
from torchweld._core.library import Function, refuse_double_backward
from torchweld._core.precision import upcast
from torchweld._ops.norm.channel_norm.reference import moments


class _Reports(Function):
    @staticmethod
    def forward(ctx: Any, report: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return stacked_over_ranks(report, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward("synchronized batch norm")
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad, group=ctx.group)
        return grad[dist.get_rank(ctx.group)], None


def moments_over_ranks(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, group: Group
) -> tuple[Tensor, Tensor]:
    channels = input.shape[1]
    if input.numel():
        mean, variance = (moment[0] for moment in moments(input, channels, False))
    else:  # Zeros that depend on the input, so that this rank joins backward's collective too.
        mean = variance = upcast(input).sum([0, *range(2, input.dim())])
    reports = _Reports.apply(torch.cat([mean, variance, mean.new_full((1,), input.numel() // channels)]), group)
    means, variances, counts = reports.split([channels, channels, 1], 1)
    counts = counts.detach()
    total = counts.sum()
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    with torch.no_grad():
        for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1).clamp(min=1))):
            if running is not None:
                running.copy_(torch.where(total > 0, (1 - momentum) * upcast(running) + momentum * value, running))
    return mean[None], variance[None]
