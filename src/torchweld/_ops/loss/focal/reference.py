"""Sigmoid focal loss in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.precision import upcast

BACKGROUND = -1


def focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float, gamma: float, smoothing: float, ignore_index: int, summed: bool
) -> Tensor:
    logits, counted = upcast(inputs), None
    if not targets.is_floating_point():
        if not torch.compiler.is_compiling():
            check_cpu_indices("Target", targets, inputs.shape[-1], ignore_index, BACKGROUND)
        counted = targets[..., None] != ignore_index
        logits = logits.where(counted, 0.0)
        targets = targets[..., None] == torch.arange(inputs.shape[-1], device=inputs.device)
    truth = targets.to(logits.dtype)
    smoothed = truth * (1 - smoothing) + smoothing / 2
    entropy = -smoothed * F.logsigmoid(logits) - (1 - smoothed) * F.logsigmoid(-logits)
    miss = truth * torch.sigmoid(-logits) + (1 - truth) * torch.sigmoid(logits)
    losses = entropy * miss.clamp(min=torch.finfo(miss.dtype).tiny) ** gamma
    if alpha >= 0:
        losses = losses * (alpha * truth + (1 - alpha) * (1 - truth))
    losses = losses if counted is None else losses.where(counted, 0.0)
    return losses.sum() if summed else losses
