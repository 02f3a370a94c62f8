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


def _image_inputs(make: Maker, batch: int, height: int, width: int, heads: int, size: int) -> Inputs:
    by_row, by_column = make(height, size // 2).detach(), make(width + 1, size // 2).detach()
    tables = {"cos_h": by_row.cos(), "sin_h": by_row.sin(), "cos_w": by_column.cos(), "sin_w": by_column.sin()}
    return {"input": make(batch, height, width, heads, size), **tables}


def _plain_2d(drop: Drop, input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor) -> Tensor:
    (first, second), width = input.chunk(2, -1), input.shape[2]
    by_row = _plain(drop, first, cos_h[:, None, None], sin_h[:, None, None])
    return torch.cat([by_row, _plain(drop, second, cos_w[:width, None], sin_w[:width, None])], -1)


CASES = [
    Case("rotary", _inputs, api.rotary, _plain, _SHAPES),
    Case("rotary-partial-interleaved", _partial_inputs, _partial, _plain_partial, _SHAPES),
    # Batch, height, width, heads and head size.
    Case("rotary_2d", _image_inputs, api.rotary_2d, _plain_2d, [(2, 3, 2, 2, 32), (2, 2, 3, 3, 20)]),
]
