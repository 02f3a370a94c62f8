"""The operators of simulated small floats, and the Function that treats a value and its gradient apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, unaliased
from torchweld._ops.blocksparse.small_float.reference import RUN


@operator()
def quantize_values(
    input: Tensor, highest: Tensor, seed: Tensor | None, exponents: int, fraction: int, denormals: bool
) -> Tensor:
    return input.new_empty(input.shape)


@operator()
def measure_values(input: Tensor, largest: float, smallest: float) -> Tensor:
    return input.new_empty((input.numel() + RUN - 1) // RUN, 5, dtype=torch.float32)


@operator()
def filter_values(input: Tensor, scale: float, limit: float, zero_infs: bool, zero_nans: bool) -> Tensor:
    return input.new_empty(input.shape)


class Transform(Function):
    """`transform(input, *forward)`, whose gradient is `transform(gradient, *backward)`. None skips that side."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, transform: Callable[..., Tensor], forward: Any, backward: Any) -> Tensor:
        ctx.transform, ctx.options = transform, backward
        return input.view_as(input) if forward is None else unaliased(transform(input, *forward))

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("quantize and filter_gradient have no double backward (create_graph=True)")
        return grad_out if ctx.options is None else ctx.transform(grad_out, *ctx.options), None, None, None
