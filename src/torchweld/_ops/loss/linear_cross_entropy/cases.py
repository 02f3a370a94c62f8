"""Cases of the output layer fused with cross entropy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.loss.cross_entropy.cases import plain_mean, plain_smoothed
from torchweld._ops.loss.linear_cross_entropy import api

_SHAPES = [(19, 32, 40), (6, 13, 1027)]
_HUGE = 40, 4096, 1027


def _linear_inputs(make: Maker, rows: int, width: int, classes: int) -> Inputs:
    matrix = make(classes, width, std=width**-0.5)
    return {"input": make(rows, width), "linear_weight": matrix, "target": make.integers(classes, rows)}


def _biased_linear_inputs(make: Maker, rows: int, width: int, classes: int) -> Inputs:
    inputs = _linear_inputs(make, rows, width, classes)
    inputs["target"][1::3] = -100
    return {**inputs, "linear_bias": make(classes), "weight": make(classes, mean=1.0, std=0.2).detach()}


def _linear_mean(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return api.linear_cross_entropy(
        input, linear_weight, target, out_dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _plain_linear_mean(drop: Drop, input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return plain_mean(drop, F.linear(input, linear_weight), target)


def _linear_smoothed(input: Tensor, linear_weight: Tensor, target: Tensor, **tensors: Any) -> Tensor:
    return api.linear_cross_entropy(input, linear_weight, target, reduction="none", label_smoothing=0.1, **tensors)


def _plain_linear_smoothed(
    drop: Drop, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor, weight: Tensor
) -> Tensor:
    return plain_smoothed(drop, F.linear(input, linear_weight, linear_bias), target, weight)


CASES = [
    Case(
        "linear_cross_entropy", _linear_inputs, _linear_mean, _plain_linear_mean, [*_SHAPES, (5, 16, 33003)], huge=_HUGE
    ),
    Case(
        "linear_cross_entropy-unreduced",
        _biased_linear_inputs,
        _linear_smoothed,
        _plain_linear_smoothed,
        _SHAPES,
        huge=_HUGE,
    ),
]
