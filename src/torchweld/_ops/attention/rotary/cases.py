"""Cases of the rotary embeddings."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.attention.rotary import api

# Batch, length, heads and head size.
_SHAPES = [(3, 5, 2, 32), (2, 3, 3, 22), (1, 2, 1, 600)]


def _inputs(make: Maker, batch: int, length: int, heads: int, size: int) -> Inputs:
    """Laid out as attention has it: heads before length, in a tensor that has them the other way round."""
    input = make(batch, length, heads, size).detach().transpose(1, 2).requires_grad_()
    angles = make(1, 1, length, size).detach()
    return {"input": input, "cos": angles.cos(), "sin": angles.sin()}


def _plain(drop: Drop, input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = input.chunk(2, -1)
    return input * cos + torch.cat([-second, first], -1) * sin


def _partial_inputs(make: Maker, batch: int, length: int, heads: int, size: int) -> Inputs:
    return {"input": make(batch, length, heads, size), "angles": make(length, 1, size - 8)}


def _partial(input: Tensor, angles: Tensor) -> Tensor:
    return api.rotary(input, angles, interleaved=True)


def _plain_partial(drop: Drop, input: Tensor, angles: Tensor) -> Tensor:
    turned, rest = input[..., :-8], input[..., -8:]
    swapped = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    return torch.cat([turned * angles.cos() + swapped * angles.sin(), rest], -1)


CASES = [
    Case("rotary", _inputs, api.rotary, _plain, _SHAPES, rowwise=True),
    Case("rotary-partial-interleaved", _partial_inputs, _partial, _plain_partial, _SHAPES),
]
