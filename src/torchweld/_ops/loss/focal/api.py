"""Sigmoid focal loss: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_float_dtype, check_placed, check_probability
from torchweld._core.portable import recorded_as
from torchweld._core.precision import loss_dtype
from torchweld._ops.loss.focal import portable, reference
from torchweld._ops.loss.focal.autograd import FocalLoss


def _check_options(alpha: float, gamma: float, reduction: str, label_smoothing: float) -> None:
    if not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"alpha must be between 0 and 1, or -1 for no weighting, got {alpha}")
    if not gamma >= 0:
        raise ValueError(f"gamma must not be negative, got {gamma}")
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    check_probability("label_smoothing", label_smoothing)


def check_focal(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str, smoothing: float) -> None:
    check_float("inputs", inputs)
    _check_options(alpha, gamma, reduction, smoothing)
    by_class = not targets.is_floating_point()
    if by_class and (targets.dtype not in (torch.int64, torch.int32) or inputs.dim() == 0):
        raise TypeError(f"targets must be floats, or int64 or int32 class ids for rows of inputs, got {targets.dtype}")
    check_placed("targets", targets, inputs.shape[:-1] if by_class else inputs.shape, inputs.device)
    if targets.requires_grad and torch.is_grad_enabled():
        raise ValueError("targets must not require a gradient: focal loss has none for them")


@recorded_as(portable.sigmoid_focal_loss)
def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2,
    reduction: str = "none",
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torchvision.ops.sigmoid_focal_loss` in one pass each way, from dense targets or class ids.

    Args:
        inputs: The logits.
        targets: Floats of the inputs' shape; or for `[..., classes]` inputs, one integer for each row: its class, -1
            for background, or `ignore_index`. An ignored row gives zeros, and a mean leaves it out.
        alpha: The weight of positives, against `1 - alpha` for negatives; -1 for no weighting.
        gamma: The exponent of the focal factor.
        reduction: "none", "mean" or "sum".
        ignore_index: The class id of a row that does not count.
        label_smoothing: The cross entropy's targets become `targets * (1 - s) + s / 2`. The focal weights keep theirs.
        out_dtype: The loss's dtype. By default the inputs', or fp32 under autocast. A sum soon overflows fp16.
    """
    check_focal(inputs, targets, alpha, gamma, reduction, label_smoothing)
    by_class = not targets.is_floating_point()
    out_dtype = out_dtype or loss_dtype(inputs)
    check_float_dtype("out_dtype", out_dtype)

    options, summed = (alpha * 1.0, gamma * 1.0, label_smoothing * 1.0, ignore_index), reduction != "none"
    if use_kernels(inputs):
        loss = FocalLoss.apply(inputs, targets, (*options, 0), summed, torch.float32 if summed else out_dtype)
    else:
        loss = reference.focal_loss(inputs, targets, *options, summed)
    if reduction == "mean":
        loss = loss / ((targets != ignore_index).sum() * inputs.shape[-1] if by_class else inputs.numel())
    return loss.to(out_dtype)


class SigmoidFocalLoss(torch.nn.Module):
    """`sigmoid_focal_loss` as a module, with that function's options."""

    def __init__(
        self,
        alpha: float = 0.25,
        gamma: float = 2,
        reduction: str = "none",
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        _check_options(alpha, gamma, reduction, label_smoothing)
        super().__init__()
        self.alpha, self.gamma, self.reduction = alpha, gamma, reduction
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(
            inputs, targets, self.alpha * 1.0, self.gamma * 1.0, self.reduction,
            ignore_index=self.ignore_index, label_smoothing=self.label_smoothing * 1.0,
        )  # fmt: skip
