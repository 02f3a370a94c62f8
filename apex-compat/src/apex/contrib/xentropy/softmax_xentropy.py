"""`SoftmaxCrossEntropyLoss`."""

from torch import Tensor

from torchweld._interop import compute_dtype
from torchweld.functional import cross_entropy


class SoftmaxCrossEntropyLoss:
    @staticmethod
    def apply(
        logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = 0, half_to_float: bool = False
    ) -> Tensor:
        """The fp32 loss of each row of `[..., classes]` logits, and zero where the label is `padding_idx`."""
        return cross_entropy(
            logits.movedim(-1, min(logits.dim() - 1, 1)), labels, ignore_index=padding_idx, reduction="none",
            label_smoothing=smoothing, out_dtype=compute_dtype(logits.dtype),
        )  # fmt: skip
