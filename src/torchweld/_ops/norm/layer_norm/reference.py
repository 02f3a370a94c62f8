"""The norms in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import drop


def add(
    input: Tensor,
    input_bias: Tensor | None,
    residual: Tensor,
    seed: Tensor | None,
    p: float,
    width: int,
    sum_dtype: torch.dtype,
) -> Tensor:
    branch = upcast(input) if input_bias is None else upcast(input) + input_bias
    if seed is not None:
        branch = drop(branch, seed, p, width)
    return (branch + residual).to(sum_dtype)


def norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, dims: int, eps: float, center: bool, dtype: torch.dtype
) -> Tensor:
    axes = tuple(range(-dims, 0))
    values = upcast(input)
    if center:
        # The first pass removes a large common offset, and the second the rounding error of the first.
        values = values - values.detach().mean(axes, keepdim=True)
        values = values - values.mean(axes, keepdim=True)
    values = values * torch.rsqrt(values.square().mean(axes, keepdim=True) + eps)
    if weight is not None:
        values = values * weight
    if bias is not None:
        values = values + bias
    return values.to(dtype)
