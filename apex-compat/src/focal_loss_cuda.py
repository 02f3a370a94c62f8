"""The extension behind `apex.contrib.focal_loss`, whose forward also gives the gradient of the undivided sum."""

import torch
from torch import Tensor

from torchweld._interop import focal_sum_and_gradient, upcast
from torchweld.optim import multi_tensor


def forward(
    cls_output: Tensor, cls_targets_at_level: Tensor, num_positives_sum: Tensor, num_real_classes: int, alpha: float,
    gamma: float, smoothing_factor: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    numbers = num_real_classes, alpha, gamma, smoothing_factor
    total, gradient = focal_sum_and_gradient(cls_output, cls_targets_at_level, *numbers)
    return total / num_positives_sum.detach().reshape(()), gradient


@torch.no_grad()
def backward(grad_output: Tensor, partial_grad: Tensor, num_positives_sum: Tensor) -> Tensor:
    """It scales `partial_grad` in place."""
    factor = (upcast(grad_output) / num_positives_sum).reshape(())
    multi_tensor.scale([partial_grad], factor, out=[partial_grad])  # Torch has no wide loads for mixed dtypes.
    return partial_grad
