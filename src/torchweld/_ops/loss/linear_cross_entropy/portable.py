"""The output layer and its loss for tracers, TorchScript and exporters. It holds all the logits."""

import torch
from torch import Tensor

from torchweld._ops.dense.linear.portable import linear
from torchweld._ops.loss.cross_entropy.portable import cross_entropy


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    max_targets: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    logits = linear(input.reshape(-1, input.size(-1)), linear_weight, linear_bias)
    loss = cross_entropy(
        logits, target.reshape(-1), weight, ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction, label_smoothing=label_smoothing, softcap=softcap, z_loss=z_loss, out_dtype=out_dtype,
    )  # fmt: skip
    return loss.reshape_as(target) if reduction == "none" else loss
