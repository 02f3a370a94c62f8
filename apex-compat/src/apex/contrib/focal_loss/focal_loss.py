"""The focal loss of detectors."""

from torch import Tensor

from torchweld._core.precision import compute_dtype
from torchweld.functional import sigmoid_focal_loss

_IGNORED, _BACKGROUND = -2, -1


def _summed(logits: Tensor, labels: Tensor, real_classes: int, alpha: float, gamma: float, smoothing: float) -> Tensor:
    classes = logits.shape[-1]
    if not 0 < real_classes <= classes:
        raise ValueError(f"num_real_classes must be between 1 and the {classes} columns, got {real_classes}")
    labels = labels.clamp(min=_IGNORED).masked_fill_(labels < _IGNORED, _BACKGROUND)
    if real_classes < classes:
        logits, labels = logits[..., :real_classes], labels.where(labels.clamp(real_classes, classes - 1) != labels, -1)
    options = {"ignore_index": _IGNORED, "label_smoothing": smoothing, "out_dtype": compute_dtype(logits.dtype)}
    return sigmoid_focal_loss(logits, labels, alpha, gamma, "sum", **options)  # type: ignore[arg-type]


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
    total = _summed(cls_output, cls_targets_at_level, num_real_classes, alpha, gamma, label_smoothing)
    return total / num_positive_sum.detach().reshape(())


class FocalLoss:
    apply = staticmethod(focal_loss)
