"""The extension behind `apex.contrib.focal_loss`, whose forward also gives the gradient of the undivided sum."""

import torch
from torch import Tensor

from apex.contrib.focal_loss.focal_loss import _summed


def forward(
    cls_output: Tensor, cls_targets_at_level: Tensor, num_positives_sum: Tensor, num_real_classes: int, alpha: float,
    gamma: float, smoothing_factor: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    with torch.enable_grad():
        logits = cls_output.detach().requires_grad_()
        total = _summed(logits, cls_targets_at_level, num_real_classes, alpha, gamma, smoothing_factor)
    return total.detach() / num_positives_sum.reshape(()), torch.autograd.grad(total, logits)[0]


@torch.no_grad()
def backward(grad_output: Tensor, partial_grad: Tensor, num_positives_sum: Tensor) -> Tensor:
    """It scales `partial_grad` in place."""
    return partial_grad.mul_((grad_output.float() / num_positives_sum).reshape(1))
