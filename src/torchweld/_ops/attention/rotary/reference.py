"""Rotary embedding in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast


def quarter_turn(values: Tensor, interleaved: bool) -> Tensor:
    """Each pair `(a, b)` as `(-b, a)`."""
    if interleaved:
        return torch.stack([-values[..., 1::2], values[..., ::2]], -1).flatten(-2)
    first, second = values.chunk(2, -1)
    return torch.cat([-second, first], -1)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    turned, rest = upcast(input[..., : cos.shape[-1]]), input[..., cos.shape[-1] :]
    return torch.cat([(turned * cos + quarter_turn(turned, interleaved) * sin).to(input.dtype), rest], -1)
