"""Cases of the ops that keep a row's largest values."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.top_k import api

_KEPT = 8
_SHAPES = [(5, 32), (3, 101)]


def _inputs(make: Maker, *shape: int) -> Inputs:
    return {"input": make(*shape)}


def _largest(input: Tensor) -> tuple[Tensor, Tensor]:
    """`topk` would choose among equal values in no fixed way."""
    values, places = input.sort(descending=True, stable=True)
    return values[:, :_KEPT], places[:, :_KEPT]


def _plain_top_k_softmax(drop: Drop, input: Tensor) -> Tensor:
    largest, places = _largest(input)
    return torch.zeros_like(input).scatter(1, places, largest.softmax(1).to(input.dtype))


def _plain_rectified_top_k(drop: Drop, input: Tensor) -> Tensor:
    largest, places = _largest(input)
    return torch.zeros_like(input).scatter(1, places, (largest - largest[:, -1:].detach().relu()).relu())


def _plain_sparse_relu(drop: Drop, input: Tensor) -> Tensor:
    centered = input - input.detach().mean(1, keepdim=True)
    return (centered - 0.5 * centered.detach().square().mean(1, keepdim=True).sqrt()).relu()


CASES = [
    Case("top_k_softmax", _inputs, lambda input: api.top_k_softmax(input, _KEPT), _plain_top_k_softmax, _SHAPES),
    Case(
        "rectified_top_k", _inputs, lambda input: api.rectified_top_k(input, _KEPT), _plain_rectified_top_k, _SHAPES,
        gradient="surrogate",
    ),
    Case(
        "sparse_relu", _inputs, lambda input: api.sparse_relu(input, 0.5), _plain_sparse_relu, _SHAPES,
        gradient="surrogate",
    ),
]  # fmt: skip
