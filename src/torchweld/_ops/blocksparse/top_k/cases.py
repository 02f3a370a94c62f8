"""Cases of the ops that keep a row's largest values."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop
from torchweld._ops.blocksparse.top_k import api

_KEPT = 8


def _top_k_softmax(input: Tensor) -> Tensor:
    return api.top_k_softmax(input, _KEPT)


def _plain_top_k_softmax(drop: Drop, input: Tensor) -> Tensor:
    # `topk` would choose among equal values in no fixed way.
    largest, places = (part[:, :_KEPT] for part in input.sort(descending=True, stable=True))
    return torch.zeros_like(input).scatter(1, places, largest.softmax(1).to(input.dtype))


_TOP_K = Case(
    "top_k_softmax", lambda make, *shape: {"input": make(*shape)}, _top_k_softmax, _plain_top_k_softmax, [(5, 32)],
    rowwise=True,
)  # fmt: skip
CASES = [_TOP_K]
