"""Cases of the segmented layer norm."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.norm.segment_norm import api

_SEGMENTS = 4


def _norm_inputs(make: Maker, rows: int, width: int) -> Inputs:
    return {"input": make(rows, width), "weight": make(width, mean=1.0, std=0.1), "bias": make(width, std=0.1)}


def _norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return api.segment_layer_norm(input, weight, bias, segments=_SEGMENTS)


def _plain_norm(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    segments = input.unflatten(1, (_SEGMENTS, -1))
    return F.layer_norm(segments, segments.shape[2:]).flatten(1) * weight + bias


CASES = [Case("segment_layer_norm", _norm_inputs, _norm, _plain_norm, [(5, 128)])]
