"""The summed focal loss of logits whose columns from `real_classes` on are padding, as Apex has it.

Label -2 ignores its row. Other negative labels, and those of padded columns, are background.
"""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._ops.loss.focal import reference
from torchweld._ops.loss.focal.api import check_focal
from torchweld._ops.loss.focal.autograd import FocalLoss, focal_sum_and_slopes

_IGNORED = -2


def _options(logits: Tensor, labels: Tensor, real_classes: int, alpha: float, gamma: float, smoothing: float) -> Any:
    if labels.is_floating_point():
        raise TypeError(f"the labels must be int64 or int32 class ids, got {labels.dtype}")
    check_focal(logits, labels, alpha, gamma, "sum", smoothing)
    if not 0 < real_classes <= logits.shape[-1]:
        raise ValueError(f"num_real_classes must be between 1 and the {logits.shape[-1]} columns, got {real_classes}")
    return float(alpha), float(gamma), float(smoothing), _IGNORED, int(real_classes)


def _reference(logits: Tensor, labels: Tensor, options: Any) -> Tensor:
    alpha, gamma, smoothing, ignored, real_classes = options
    background = (labels < ignored) | ((labels >= real_classes) & (labels < logits.shape[-1]))
    labels = labels.masked_fill(background, reference.BACKGROUND)
    return reference.focal_loss(logits[..., :real_classes], labels, alpha, gamma, smoothing, ignored, True)


def focal_sum(logits: Tensor, labels: Tensor, *numbers: Any) -> Tensor:
    """`numbers` are the count of real classes, alpha, gamma and the smoothing."""
    options = _options(logits, labels, *numbers)
    if use_kernels(logits):
        return FocalLoss.apply(logits, labels, options, True, torch.float32)
    return _reference(logits, labels, options)


def focal_sum_and_gradient(logits: Tensor, labels: Tensor, *numbers: Any) -> tuple[Tensor, Tensor]:
    """`focal_sum` and its gradient in one pass, outside autograd."""
    options, logits = _options(logits, labels, *numbers), logits.detach()
    if use_kernels(logits):
        return focal_sum_and_slopes(logits, labels, *options)
    with torch.enable_grad():
        total = _reference(logits.requires_grad_(), labels, options)
    return total.detach(), torch.autograd.grad(total, logits)[0]
