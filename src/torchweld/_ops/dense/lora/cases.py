"""Cases of linear layers with low-rank adapters."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import autocast_dtype
from torchweld._ops.dense.lora.api import adapted, check_adapted
from torchweld._ops.dense.lora.reference import Bundle, Plan

# Rows, the input's width, the first layer's, and the rank.
_SHAPES = [(37, 48, 80, 8), (150, 100, 35, 20)]
_P = 0.25


def _layer(make: Maker, name: str, width: int, features: int, rank: int) -> Inputs:
    return {
        f"{name}weight": make(features, width, std=width**-0.5),
        f"{name}a": make(rank, width, std=width**-0.5),
        f"{name}b": make(features, rank, std=rank**-0.5),
    }


def _run(
    input: Tensor,
    up: Tensor | None,
    activation: str | None,
    scales: tuple[float, ...],
    p: float,
    params: list[Tensor | None],
) -> tuple[Tensor, ...]:
    dtype = autocast_dtype(input) or input.dtype
    plan = Plan(dtype, (Bundle(tuple(range(len(scales))), scales, p, dtype),), activation)
    check_adapted(input, up, plan, params)
    return adapted(input, up, plan, params)


def _sibling_inputs(make: Maker, rows: int, width: int, features: int, rank: int) -> Inputs:
    layers = _layer(make, "", width, features, rank) | _layer(make, "other_", width, 16, rank)
    return {"input": make(rows, width), "bias": make(features), **layers}


def _siblings(
    input: Tensor,
    bias: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    other_weight: Tensor,
    other_a: Tensor,
    other_b: Tensor,
) -> tuple[Tensor, ...]:
    return _run(input, None, None, (2.0, 0.5), _P, [weight, other_weight, bias, None, a, other_a, b, other_b])


def _plain_siblings(drop: Drop, input: Tensor, bias: Tensor, **layers: Tensor) -> tuple[Tensor, ...]:
    dropped = drop(input.expand(2, *input.shape), _P, input.shape[-1])
    first = F.linear(F.linear(dropped[0], layers["a"]), layers["b"])
    second = F.linear(F.linear(dropped[1], layers["other_a"]), layers["other_b"])
    return F.linear(input, layers["weight"], bias) + first * 2.0, F.linear(input, layers["other_weight"]) + second * 0.5


def _gated_inputs(make: Maker, rows: int, width: int, features: int, rank: int) -> Inputs:
    return {"input": make(rows, width), "up": make(rows, width), **_layer(make, "", width, features, rank)}


def _gated(input: Tensor, up: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _run(input, up, "silu", (1.5,), 0.0, [weight, None, a, b])[0]


def _plain_gated(drop: Drop, input: Tensor, up: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    gated = F.silu(input) * up
    return F.linear(gated, weight) + F.linear(F.linear(gated, a), b) * 1.5


def _frozen_gated_inputs(make: Maker, *shape: int) -> Inputs:
    inputs = _gated_inputs(make, *shape)
    return inputs | {"weight": inputs["weight"].detach()}


FROZEN_GATED = Case("lora-gated-frozen", _frozen_gated_inputs, _gated, _plain_gated, _SHAPES)
CASES = [
    Case("lora-siblings-dropout", _sibling_inputs, _siblings, _plain_siblings, _SHAPES),
    Case("lora-gated", _gated_inputs, _gated, _plain_gated, [(70, 100, 35, 20)]),
]
