"""Gives a result the strides that torch's would have."""

from collections.abc import Sequence

import torch
from torch import Tensor


def restride(input: Tensor, order: Sequence[int], inverse: Sequence[int]) -> Tensor:
    """The tensor with its dimensions in this order in memory. It is copied only if they are not."""
    ordered = input.permute(*order)
    return input if ordered.is_contiguous() else ordered.contiguous().permute(*inverse)


def laid_out_as(input: Tensor, out: Tensor) -> Tensor:
    """A result, as an elementwise op on the input would lay it out.

    Patterns permute a step's input so that it should be contiguous, but Dynamo's strides are only a forecast.
    """
    if input.is_contiguous():
        return out.contiguous()
    like = torch.empty_like(input, dtype=out.dtype)
    return out.contiguous() if like.is_contiguous() else like.copy_(out)
