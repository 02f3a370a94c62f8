"""Sigmoid focal loss in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.precision import upcast

BACKGROUND = -1


def losses(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, smoothing: float, ignore_index: int) -> Tensor:
    logits = upcast(inputs)
    counted: Tensor | None = None
    if not targets.is_floating_point():
        counted = targets.unsqueeze(-1) != ignore_index
        logits = logits.masked_fill(~counted, 0.0)
        targets = targets.unsqueeze(-1) == torch.arange(inputs.size(-1), device=inputs.device)
    truth = targets.to(logits.dtype)
    smoothed = truth * (1 - smoothing) + smoothing / 2
    entropy = -smoothed * F.logsigmoid(logits) - (1 - smoothed) * F.logsigmoid(-logits)
    miss = truth * torch.sigmoid(-logits) + (1 - truth) * torch.sigmoid(logits)
    smallest_normal = 2.0**-1022 if miss.dtype == torch.float64 else 2.0**-126
    out = entropy * miss.clamp(min=smallest_normal) ** gamma
    if alpha >= 0:
        out = out * (alpha * truth + (1 - alpha) * (1 - truth))
    return out if counted is None else out.masked_fill(~counted, 0.0)


def focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float, gamma: float, smoothing: float, ignore_index: int, summed: bool
) -> Tensor:
    if not targets.is_floating_point() and not torch.compiler.is_compiling():
        check_cpu_indices("Target", targets, inputs.shape[-1], ignore_index, BACKGROUND)
    out = losses(inputs, targets, alpha, gamma, smoothing, ignore_index)
    return out.sum() if summed else out
