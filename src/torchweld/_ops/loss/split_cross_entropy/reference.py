"""What each rank reports of its classes, and how the reports become the loss, in plain torch."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchweld._core.checks import require
from torchweld._core.collectives import Group, stacked_over_ranks
from torchweld._core.library import Function, refuse_double_backward
from torchweld._ops.loss.cross_entropy.reference import capped, label_shares


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    softcap: float
    z_loss: float
    first_class: int
    num_classes: int


class Report(NamedTuple):
    """Each field has a value for every row."""

    peak: Tensor  # The largest logit.
    total: Tensor  # The sum of exponentials under it.
    picked: Tensor  # The label's logit, or zero.
    owners: Tensor  # Whether the label is here.
    mass: Tensor  # The sum of the class weights.
    spread: Tensor  # The weighted sum of the logits about the peak.


class _Gathered(Function):
    """Every rank makes the same loss of the result, so the gradient of a rank's report needs no collective."""

    @staticmethod
    def forward(ctx: Any, report: Tensor, group: Group) -> Tensor:
        ctx.rank = dist.get_rank(group)
        return stacked_over_ranks(report, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward("vocab_parallel_cross_entropy")
        return grad[ctx.rank], None


def pick(logits: Tensor, target: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The fields `picked` and `owners`."""
    label = target - options.first_class
    here = (target != options.ignore_index) & (label >= 0) & (label < logits.shape[1])
    values = capped(logits.gather(1, (label * here)[:, None])[:, 0], options.softcap)
    return torch.where(here, values, 0.0), here.to(values.dtype)


def report(logits: Tensor, target: Tensor, own_weight: Tensor | None, options: Options) -> Report:
    values = capped(torch.where((target != options.ignore_index)[:, None], logits, 0.0), options.softcap)
    if not logits.shape[1]:
        zeros = values.sum(1)
        return Report(zeros.detach() - torch.inf, zeros, zeros, zeros.detach(), zeros, zeros)
    peak = values.detach().amax(1)
    gaps = values - peak.nan_to_num(torch.nan, torch.inf, 0.0)[:, None]
    weight = values.new_ones(logits.shape[1]) if own_weight is None else own_weight.to(values.dtype)
    spread = (gaps * weight).sum(1) if options.smoothing else torch.zeros_like(peak)
    return Report(peak, gaps.exp().sum(1), *pick(logits, target, options), weight.sum().expand_as(peak), spread)


def merge(
    own: Report, target: Tensor, weight: Tensor | None, options: Options, group: Group
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, its share in a mean, and its largest logit with the log-sum-exp above it."""
    ranks = Report(*_Gathered.apply(torch.stack(list(own)), group).unbind(1))
    counted = target != options.ignore_index
    require(ranks.owners.sum(0) == counted, "a target is in the classes of no rank, or of several", IndexError)
    peaks = ranks.peak.detach()
    peak = peaks.amax(0)
    log_total = torch.where(counted, (ranks.total * (peaks - peak).exp()).sum(0), 1.0).log()
    shares = label_shares(target, counted, weight, peak.dtype)
    losses = (1 - options.smoothing) * shares * (peak - ranks.picked.sum(0) + log_total)
    if options.smoothing:
        above = torch.where(ranks.mass == 0, 0.0, peak - peaks + log_total)
        losses = losses + options.smoothing / options.num_classes * (ranks.mass.detach() * above - ranks.spread).sum(0)
    if options.z_loss:
        losses = losses + options.z_loss * shares * (peak + log_total).square()
    return torch.where(counted, losses, 0.0), shares, torch.stack([peak, log_total], 1)
