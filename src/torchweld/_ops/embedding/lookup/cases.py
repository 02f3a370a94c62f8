"""Cases of embeddings and embedding bags."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.embedding.lookup import api


def skewed_ids(rows: int, *shape: int, device: torch.device) -> Tensor:
    return (torch.rand(shape, device=device) ** 8 * rows).long().clamp(max=rows - 1)


def _bag_inputs(make: Maker, bags: int, length: int, rows: int, width: int) -> Inputs:
    return {
        "weight": make(rows, width),
        "input": skewed_ids(rows, bags * length, device=make.device),
        "offsets": F.pad(make.integers(bags * length + 1, max(bags - 1, 0)).sort().values, (1, 0))[:bags],
        "per_sample_weights": make(bags * length),
    }


def _plain_bags(drop: Drop, weight: Tensor, input: Tensor, offsets: Tensor, per_sample_weights: Tensor) -> Tensor:
    if weight.is_cuda and weight.dtype == torch.bfloat16:  # Torch has no gradient for these weights there.
        return _plain_bags(drop, weight.float(), input, offsets, per_sample_weights.float()).bfloat16()
    return F.embedding_bag(input, weight, offsets, mode="sum", per_sample_weights=per_sample_weights)


def _inputs(make: Maker, batch: int, length: int, rows: int, width: int) -> Inputs:
    return {"weight": make(rows, width), "input": skewed_ids(rows, batch, length, device=make.device)}


def _plain(drop: Drop, weight: Tensor, input: Tensor) -> Tensor:
    return F.embedding(input, weight)


# Batch, ids for each item, rows and width.
_SHAPES = [(4, 2, 5, 64), (7, 4, 30, 301)]
CASES = [
    Case("embedding", _inputs, api.embedding, _plain, _SHAPES),
    Case("embedding_bag", _bag_inputs, functools.partial(api.embedding_bag, mode="sum"), _plain_bags, _SHAPES),
]
