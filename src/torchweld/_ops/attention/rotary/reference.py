"""Rotary embedding in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.portable import halves
from torchweld._core.precision import upcast


class Pairing(NamedTuple):
    """Where a pair's two channels are: side by side if interleaved, and otherwise one in each half.

    Attributes:
        by_pair: The tables have a column for each pair, and not for each channel.
    """

    reads_interleaved: bool
    writes_interleaved: bool
    by_pair: bool = False


def quarter_turn(values: Tensor, interleaved: bool) -> Tensor:
    """Each pair `(a, b)` as `(-b, a)`."""
    if interleaved:
        return torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2)
    first, second = halves(values)
    return torch.cat([-second, first], -1)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    turned, rest = upcast(input[..., : cos.shape[-1]]), input[..., cos.shape[-1] :]
    return torch.cat([(turned * cos + quarter_turn(turned, interleaved) * sin).to(input.dtype), rest], -1)


def rotate_pairs(input: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing) -> Tensor:
    """`rotary` for any pairing, in fp32."""
    input, interleaved = upcast(input), pairing.writes_interleaved
    if pairing.by_pair:
        cos, sin = (table.repeat_interleave(2, -1) if interleaved else table.tile(2) for table in (cos, sin))
    if pairing.reads_interleaved != interleaved:
        width = cos.shape[-1]
        pairs = input[..., :width].unflatten(-1, (2, -1) if interleaved else (-1, 2))
        input = torch.cat([pairs.mT.flatten(-2), input[..., width:]], -1)
    return rotary(input, cos, sin, interleaved)
