"""Sigmoid focal loss for tracers, TorchScript and exporters."""

import torch
from torch import Tensor

from torchweld._core.portable import as_loss
from torchweld._ops.loss.focal import reference


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: float = 0.25,
    gamma: float = 2.0,
    reduction: str = "none",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError("reduction must be one of none, mean, sum, got " + reduction)
    loss = reference.losses(inputs, targets, alpha, gamma, label_smoothing, ignore_index)
    if reduction == "sum":
        loss = loss.sum()
    elif reduction == "mean" and targets.is_floating_point():
        loss = loss.mean()
    elif reduction == "mean":
        loss = loss.mean(-1).sum() / (targets != ignore_index).to(loss.dtype).sum()
    return as_loss(loss, inputs, out_dtype)
