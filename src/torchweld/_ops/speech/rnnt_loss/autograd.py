"""The transducer loss's operators and Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.speech.rnnt_loss.reference import Options


def allocate_lattices(labels: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The losses, and for each cell its scores and the log-probabilities of reaching it and of finishing from it.

    The scores are the largest logit, the log of the sum under it, and the log-probabilities of the blank and the label.
    """
    lattice = labels.shape[0], length, labels.shape[1] + 1
    return (
        labels.new_empty(lattice[0], dtype=torch.float32),
        labels.new_empty(*lattice, 4, dtype=torch.float32),
        labels.new_empty(*lattice, 2, dtype=torch.float64),
    )


@operator()
def rnnt_forward(
    logits: Tensor,
    cells: Tensor | None,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    length: int,
    blank: int,
    normalize: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_lattices(labels, length)


@operator()
def rnnt_backward(
    grad_losses: Tensor,
    scores: Tensor,
    paths: Tensor,
    logits: Tensor,
    cells: Tensor | None,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    *,
    blank: int,
    normalize: bool,
    clamp: float,
    fastemit: float,
) -> Tensor:
    return logits.new_empty(size=logits.shape)


class TransducerLoss(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        cells: Tensor | None,
        labels: Tensor,
        frames: Tensor,
        counts: Tensor,
        length: int,
        options: Options,
    ) -> Tensor:
        tensors = logits, cells, labels, frames, counts
        losses, scores, paths = rnnt_forward(*tensors, length, options.blank, options.normalize)
        ctx.save_for_backward(scores, paths, *tensors)
        ctx.options = options
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("transducer loss")
        (scores, paths, logits, cells, labels, frames, counts), options = ctx.saved_tensors, ctx.options
        grad = rnnt_backward(
            grad_losses, scores, paths, logits, cells, labels, frames, counts,
            blank=options.blank, normalize=options.normalize, clamp=options.clamp, fastemit=options.fastemit,
        )  # fmt: skip
        return grad, None, None, None, None, None, None
