"""The transducer loss: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_float_dtype, check_integers
from torchweld._core.lattice import packed_cells, within
from torchweld._core.portable import keyword_only, refuse_scripting
from torchweld._core.precision import loss_dtype
from torchweld._ops.speech.rnnt_loss import reference
from torchweld._ops.speech.rnnt_loss.autograd import TransducerLoss


def checked_options(classes: int, blank: int, normalize: bool, clamp: float, fastemit: float) -> reference.Options:
    if not -classes <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes, got {blank}")
    if not fastemit >= 0:
        raise ValueError(f"fastemit_lambda must not be negative, got {fastemit}")
    return reference.Options(blank % classes, normalize, clamp * 1.0, fastemit * 1.0)


def checked_transcripts(
    targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor, lattice: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """The three as int64, safe to index with. `lattice` is the shape of padded logits."""
    batch, length, width, classes = lattice
    check_integers("targets", targets, (batch, width - 1), device)
    check_integers("logit_lengths", logit_lengths, (batch,), device)
    check_integers("target_lengths", target_lengths, (batch,), device)
    if length < 1:
        raise ValueError(f"logits must have at least one frame, got {length}")
    frames = within(logit_lengths, 1, length, "logit_lengths must be at least 1 and at most the frames of logits")
    counts = within(target_lengths, 0, width - 1, "target_lengths must be at least 0 and at most the width of targets")
    used = torch.arange(width - 1, device=device) < counts[:, None]
    labels = within(targets.where(used, 0), 0, classes - 1, "targets must be at least 0 and below the count of classes")
    return labels, frames, counts


def reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit_lambda: float = 0.0,
    max_logit_length: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torchaudio.functional.rnnt_loss`. It keeps no copy of the logits, and takes any padding and empty transcripts.

    Args:
        logits: `[batch, frames, labels + 1, classes]`; or packed as `[rows, classes]`, where each sample has a row for
            each of its frames and, within that, each of its `target_length + 1` counts.
        targets: `[batch, labels]`. What lies past a sample's length is not read.
        logit_lengths: `[batch]`: each sample's frames.
        target_lengths: `[batch]`: each sample's labels.
        blank: The blank's class. A negative one counts from the end.
        clamp: If positive, the gradient is clamped to this magnitude.
        reduction: "none", "mean" or "sum".
        fused_log_softmax: If False, the logits are log-probabilities already.
        fastemit_lambda: FastEmit. The gradient through emitting a label grows by this share; the loss is unchanged.
        max_logit_length: For packed logits, a bound on `logit_lengths`.
        out_dtype: The loss's dtype. By default the logits', or fp32 under autocast.
    """
    check_float("logits", logits)
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    packed = logits.dim() == 2 and max_logit_length is not None
    if not packed and logits.dim() != 4:
        raise ValueError(f"logits must have 4 dimensions, or 2 with max_logit_length, got shape {tuple(logits.shape)}")
    if targets.dim() != 2:
        raise ValueError(f"targets must be [batch, labels], got shape {tuple(targets.shape)}")
    batch, length, width = (
        (targets.shape[0], max_logit_length or 0, targets.shape[1] + 1) if packed else logits.shape[:3]
    )
    lattice = (batch, length, width, logits.shape[-1])
    options = checked_options(lattice[3], blank, fused_log_softmax, clamp, fastemit_lambda)
    out_dtype = out_dtype or loss_dtype(logits)
    check_float_dtype("out_dtype", out_dtype)
    labels, frames, counts = checked_transcripts(targets, logit_lengths, target_lengths, lattice, logits.device)
    cells = packed_cells(logits.shape[0], frames, counts + 1, length, width) if packed else None
    run = TransducerLoss.apply if use_kernels(logits) else reference.rnnt_loss
    return reduce_losses(run(logits, cells, labels, frames, counts, length, options), reduction).to(out_dtype)


class RNNTLoss(torch.nn.Module):
    """`torchaudio.transforms.RNNTLoss` on `rnnt_loss`, with that function's `fastemit_lambda`."""

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit_lambda: float = 0.0,
    ) -> None:
        check_choice("reduction", reduction, ("none", "mean", "sum"))
        super().__init__()
        self.blank, self.clamp, self.reduction = blank, clamp, reduction
        self.fused_log_softmax, self.fastemit_lambda = fused_log_softmax, fastemit_lambda

    @keyword_only("max_logit_length")
    def forward(
        self,
        logits: Tensor,
        targets: Tensor,
        logit_lengths: Tensor,
        target_lengths: Tensor,
        max_logit_length: int | None = None,
    ) -> Tensor:
        return rnnt_loss(
            logits, targets, logit_lengths, target_lengths, self.blank, self.clamp, self.reduction,
            self.fused_log_softmax, fastemit_lambda=self.fastemit_lambda, max_logit_length=max_logit_length,
        )  # fmt: skip
