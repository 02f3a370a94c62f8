"""The focal loss of detectors."""

from torch import Tensor

from torchweld._interop import focal_sum


def focal_loss(
    cls_output: Tensor,
    cls_targets_at_level: Tensor,
    num_positive_sum: Tensor,
    num_real_classes: int,
    alpha: float,
    gamma: float,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The sum over `num_positive_sum`. Label -2 ignores its row, and other negative labels are background."""
    total = focal_sum(cls_output, cls_targets_at_level, num_real_classes, alpha, gamma, label_smoothing)
    return total / num_positive_sum.detach().reshape(())


class FocalLoss:
    apply = staticmethod(focal_loss)
