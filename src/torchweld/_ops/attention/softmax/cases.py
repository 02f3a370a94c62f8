"""Cases of the masked softmax."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.attention.softmax import api

# Batch, heads, queries and keys. The last has rows too long for registers.
_SHAPES = [(3, 2, 5, 32), (2, 3, 7, 131), (1, 1, 2, 17000)]


def _boolean_inputs(make: Maker, batch: int, heads: int, queries: int, keys: int) -> Inputs:
    mask = make.chance(0.2, batch, 1, queries, keys)
    mask[..., 0] = False
    return {"input": make(batch, heads, queries, keys, std=8.0), "mask": mask}


def _additive_inputs(make: Maker, batch: int, heads: int, queries: int, keys: int) -> Inputs:
    return {"input": make(batch, heads, queries, keys, std=8.0), "mask": make(heads, 1, keys)}


def _plain_boolean(drop: Drop, input: Tensor, mask: Tensor) -> Tensor:
    return (input * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


def _plain_causal(drop: Drop, input: Tensor, mask: Tensor) -> Tensor:
    future = torch.ones(input.shape[-2:], dtype=torch.bool, device=input.device).triu(1)
    return drop((input * 0.3 + mask).masked_fill(future, -torch.inf).softmax(-1), 0.2, input.shape[-1])


def _causal(input: Tensor, mask: Tensor) -> Tensor:
    return api.masked_softmax(input, mask, 0.3, is_causal=True, dropout_p=0.2)


def _boolean(input: Tensor, mask: Tensor) -> Tensor:
    return api.masked_softmax(input, mask, 0.125)


CASES = [
    Case("masked_softmax", _boolean_inputs, _boolean, _plain_boolean, _SHAPES),
    Case("masked_softmax-causal-dropout", _additive_inputs, _causal, _plain_causal, _SHAPES),
]
