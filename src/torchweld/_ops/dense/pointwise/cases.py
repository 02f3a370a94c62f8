"""Cases of bias + activation, and of dropout."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.dense.pointwise import api

_SHAPES = [(70, 256), (5, 333), (3, 1)]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "squared_relu": lambda input: F.relu(input) ** 2,
    "quick_gelu": lambda input: input * F.sigmoid(1.702 * input),
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
}


def _inputs(make: Maker, rows: int, width: int) -> Inputs:
    return {"input": make(rows, width, std=2.0), "bias": make(width)}


def _bias_activation(activation: str, p: float = 0.0) -> Case:
    def ours(input: Tensor, bias: Tensor) -> Tensor:
        return api.bias_activation(input, bias, activation, dropout_p=p)

    def plain(drop: Drop, input: Tensor, bias: Tensor) -> Tensor:
        return drop(_ACTIVATIONS[activation](input + bias), p, len(bias))

    return Case(f"bias_{activation}{'-dropout' if p else ''}", _inputs, ours, plain, _SHAPES)


def _dropout_add(input: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return api.dropout_add(input, residual, 0.25, bias=bias)


def _plain_dropout_add(drop: Drop, input: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return residual + drop(input + bias, 0.25, len(bias))


_DROPOUT = Case(
    "dropout",
    lambda make, *shape: {"input": make(*shape)},
    lambda input: api.dropout(input, 0.1),
    lambda drop, input: drop(input, 0.1, input.numel()),
    _SHAPES,
)
CASES = [
    *map(_bias_activation, _ACTIVATIONS),
    _bias_activation("gelu", 0.1),
    _DROPOUT,
    Case(
        "dropout_add",
        lambda make, *shape: {**_inputs(make, *shape), "residual": make(*shape)},
        _dropout_add,
        _plain_dropout_add,
        _SHAPES,
    ),
]
