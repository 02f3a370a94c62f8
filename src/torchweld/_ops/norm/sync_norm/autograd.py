"""Batch norm's stages, with an all-gather between the two of forward and an all-reduce between the two of backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.collectives import Group, stacked_over_ranks
from torchweld._core.library import Function, operator
from torchweld._ops.norm.channel_norm.autograd import ChannelNorm, Form, channel_moments, norm_gradients


@operator(mutates=("running_mean", "running_var"))
def merge_reports(
    reports: Tensor, running_mean: Tensor | None, running_var: Tensor | None, rank: int, momentum: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each channel: the mean and the biased variance over all ranks, and this rank's share of the values."""
    shape = 1, reports.shape[1] // 2
    return reports.new_empty(shape), reports.new_empty(shape), reports.new_empty(shape)


def moments_over_ranks(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, group: Group
) -> tuple[Tensor, Tensor, Tensor]:
    channels = input.shape[1]
    if input.numel():
        mean, variance = channel_moments(input.detach(), None, None, channels, False, 0.0)
        report = torch.cat([mean[0], variance[0], mean.new_full((1,), input.numel() // channels)])
    else:
        report = input.new_zeros(2 * channels + 1, dtype=torch.float32)
    return merge_reports(stacked_over_ranks(report, group), running_mean, running_var, dist.get_rank(group), momentum)


class SyncNorm(Function):
    """`ChannelNorm` with the statistics of `moments_over_ranks`. A rank with no values only joins the collective."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        variance: Tensor,
        share: Tensor,
        form: Form,
        group: Group,
    ) -> Tensor:
        ctx.share, ctx.group = share, group
        if input.numel():
            return ChannelNorm.forward(ctx, input, residual, weight, bias, mean, variance, form)
        ctx.save_for_backward(input, residual, weight, bias)
        return torch.empty_like(input)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        def over_ranks(means: Tensor) -> Tensor:
            means = means * ctx.share
            dist.all_reduce(means, group=ctx.group)
            return means

        if grad_out.numel():
            return *norm_gradients(ctx, grad_out, over_ranks), None, None, None, None, None
        if ctx.needs_input_grad[0]:
            over_ranks(ctx.share.new_zeros(2, *ctx.share.shape))
        zeros = [None if tensor is None else torch.zeros_like(tensor) for tensor in ctx.saved_tensors]
        return *zeros, None, None, None, None, None
