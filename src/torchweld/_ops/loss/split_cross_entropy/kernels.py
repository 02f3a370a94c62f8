"""Cross entropy's own kernels do the work: one read of the logits each way."""

from typing import Any

from torch import Tensor

from torchweld._ops.loss.cross_entropy.kernels import cross_entropy_backward


def split_loss_backward(grad: Tensor, *arguments: Any) -> None:
    *shared, first_class, num_classes = arguments
    cross_entropy_backward(grad, *shared, vocabulary=(first_class, num_classes))
