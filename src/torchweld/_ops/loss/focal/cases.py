"""Cases of the focal loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.loss.focal import api


def _focal_inputs(make: Maker, rows: int, classes: int) -> Inputs:
    return {"inputs": make(rows, classes, mean=-1.0, std=3.0), "targets": make.integers(classes + 1, rows) - 1}


def _focal(inputs: Tensor, targets: Tensor) -> Tensor:
    wide = torch.promote_types(inputs.dtype, torch.float32)
    return api.sigmoid_focal_loss(inputs, targets, reduction="sum", out_dtype=wide)


def _plain_focal(drop: Drop, inputs: Tensor, targets: Tensor) -> Tensor:
    positive = targets[:, None] == torch.arange(inputs.shape[1], device=inputs.device)
    entropy = F.binary_cross_entropy_with_logits(inputs, positive.to(inputs.dtype), reduction="none")
    losses = entropy * torch.where(positive, -inputs, inputs).sigmoid().square()
    return torch.where(positive, 0.25 * losses, 0.75 * losses).sum(
        dtype=torch.promote_types(inputs.dtype, torch.float32)
    )


CASES = [Case("sigmoid_focal_loss", _focal_inputs, _focal, _plain_focal, [(40, 80), (101, 91)])]
