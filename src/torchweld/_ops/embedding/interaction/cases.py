"""Cases of the dot interaction."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import autocast_dtype
from torchweld._ops.embedding.interaction import api


def _inputs(make: Maker, batch: int, count: int, width: int) -> Inputs:
    return {"features": make(batch, count, width, std=width**-0.25)}


def _plain(drop: Drop, features: Tensor) -> Tensor:
    features = features.to(autocast_dtype(features) or features.dtype)
    rows, columns = torch.tril_indices(features.shape[1], features.shape[1], -1, device=features.device)
    padding = features.new_zeros(len(features), -(features.shape[2] + len(rows)) % 8)
    return torch.cat([features[:, 0], torch.bmm(features, features.mT)[:, rows, columns], padding], 1)


CASES = [Case("dot_interaction", _inputs, api.dot_interaction, _plain, [(2, 5, 16), (2, 27, 139)])]
