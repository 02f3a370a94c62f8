"""Cases of cross entropy."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.loss.cross_entropy import api

# Short rows in one tile, long rows that start off a 16-byte boundary, and rows of several blocks.
_SHAPES = [(37, 10), (6, 1027), (3, 20001)]


def _inputs(make: Maker, rows: int, classes: int) -> Inputs:
    return {"input": make(rows, classes, std=2.0), "target": make.integers(classes, rows)}


def _weighted_inputs(make: Maker, rows: int, classes: int) -> Inputs:
    inputs = _inputs(make, rows, classes)
    inputs["target"][1::3] = -100
    return {**inputs, "weight": make(classes, mean=1.0, std=0.2).detach()}


def _spatial_inputs(make: Maker, batch: int, classes: int, height: int, width: int) -> Inputs:
    return {"input": make(batch, classes, height, width), "target": make.integers(classes, batch, height, width)}


def _mean(input: Tensor, target: Tensor) -> Tensor:
    return api.cross_entropy(input, target, out_dtype=torch.promote_types(input.dtype, torch.float32))


def plain_mean(drop: Drop, input: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(input.to(torch.promote_types(input.dtype, torch.float32)), target)


def _smoothed(input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return api.cross_entropy(input, target, weight, reduction="none", label_smoothing=0.1)


def plain_smoothed(drop: Drop, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.cross_entropy(input, target, weight, reduction="none", label_smoothing=0.1)


def _capped(input: Tensor, target: Tensor) -> Tensor:
    return api.cross_entropy(input, target, reduction="none", softcap=5.0, z_loss=0.01)


def _plain_capped(drop: Drop, input: Tensor, target: Tensor) -> Tensor:
    logits = 5.0 * torch.tanh(input / 5.0)
    return F.cross_entropy(logits, target, reduction="none") + 0.01 * logits.logsumexp(1).square()


CASES = [
    Case("cross_entropy", _inputs, _mean, plain_mean, _SHAPES),
    Case("cross_entropy-weighted", _weighted_inputs, _smoothed, plain_smoothed, _SHAPES),
    Case("cross_entropy-capped", _inputs, _capped, _plain_capped, _SHAPES),
    Case("cross_entropy-spatial", _spatial_inputs, _smoothed, plain_smoothed, [(3, 21, 5, 7)]),
]
