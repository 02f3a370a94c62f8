"""Cases of the simulated small floats, the gradient filter and the overflow statistics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.small_float import api

_SHAPES = [(5, 64), (7, 301)]
_FORMAT = api.FloatFormat(4, 3)
_MAGNITUDES = sorted({steps * 2.0 ** (exponent - 3) for exponent in range(-7, 8) for steps in range(16)})
_LARGEST, _SMALLEST = 4.0, 0.25


class _BothWays(torch.autograd.Function):
    """Applies one function to a tensor and to its gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.function = function
        return function(input)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return ctx.function(grad_out), None


def _inputs(make: Maker, *shape: int) -> Inputs:
    return {"input": make(*shape, std=2.0)}


def _nearest(values: Tensor) -> Tensor:
    """Looks each value up among all that the format has."""
    magnitudes = values.new_tensor(_MAGNITUDES)
    place = torch.bucketize(values.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2, right=True)
    return magnitudes[place].copysign(values)


def _statistics(input: Tensor) -> list[Tensor]:
    """In the input's dtype, which is as accurate as they promise to be."""
    return [value.to(input.dtype) for value in api.overflow_statistics(input, _LARGEST, _SMALLEST)]


def _plain_statistics(drop: Drop, input: Tensor) -> list[Tensor]:
    size = input.abs() if input.numel() else input.new_zeros(1)
    shares = [lost.to(input.dtype).mean() for lost in (size > _LARGEST, (size > 0) & (size < _SMALLEST))]
    return [*shares, size.mean(), size.std(correction=0), size.max()]


CASES = [
    Case(
        "quantize",
        _inputs,
        lambda input: api.quantize(input, _FORMAT),
        lambda drop, input: _BothWays.apply(input, _nearest),
        _SHAPES,
        gradient="surrogate",
    ),
    Case(
        "filter_gradient",
        _inputs,
        lambda input: api.filter_gradient(input, 0.7, 1.5, zero_infs=True, zero_nans=True, forward=True),
        lambda drop, input: _BothWays.apply(input, lambda values: (values * 0.7).clamp(-1.5, 1.5)),
        _SHAPES,
        gradient="surrogate",
    ),
    Case(
        "overflow_statistics",
        lambda make, *shape: {"input": make(*shape, std=2.0).detach()},
        _statistics,
        _plain_statistics,
        _SHAPES,
        gradient=None,
    ),
]
