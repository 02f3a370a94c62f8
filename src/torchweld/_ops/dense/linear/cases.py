"""Cases of the linear layer and the MLP."""

import itertools

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.dense.linear import api

_MLP_SHAPES = [(21, 32, 64, 16), (5, 13, 7, 9, 3)]


def _mlp_inputs(make: Maker, rows: int, *sizes: int) -> Inputs:
    inputs = {"input": make(rows, sizes[0])}
    for index, (before, after) in enumerate(itertools.pairwise(sizes)):
        inputs |= {f"weight{index}": make(after, before, std=before**-0.5), f"bias{index}": make(after, std=0.3)}
    return inputs


def _mlp(activation: str, activate_last: bool, recompute: bool = False) -> Case:
    def ours(input: Tensor, **params: Tensor) -> Tensor:
        weights, biases = (
            [params[f"{kind}{index}"] for index in range(len(params) // 2)] for kind in ("weight", "bias")
        )
        return api.mlp(input, weights, biases, activation, activate_last=activate_last, recompute=recompute)

    def plain(drop: Drop, input: Tensor, **params: Tensor) -> Tensor:
        for index in range(len(params) // 2):
            input = F.linear(input, params[f"weight{index}"], params[f"bias{index}"])
            if activate_last or index < len(params) // 2 - 1:
                input = getattr(F, activation)(input)
        return input

    return Case(f"mlp-{activation}", _mlp_inputs, ours, plain, _MLP_SHAPES, huge=(40, 4096, 4096, 64))


def _linear_inputs(make: Maker, rows: int, before: int, after: int) -> Inputs:
    return {"input": make(rows, before), "weight": make(after, before, std=before**-0.5), "bias": make(after, std=0.3)}


CASES = [
    Case(
        "linear",
        _linear_inputs,
        api.linear,
        lambda drop, input, weight, bias: F.linear(input, weight, bias),
        [(21, 32, 64), (5, 13, 7)],
        huge=(40, 256, 4096),
    ),
    _mlp("relu", activate_last=True),
    _mlp("sigmoid", activate_last=True),
    _mlp("gelu", activate_last=False, recompute=True),
]
