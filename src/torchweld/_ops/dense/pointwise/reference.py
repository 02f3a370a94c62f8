"""Bias, activation, dropout and residual in plain torch."""

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.precision import upcast
from torchweld._core.random import drop


def pointwise(
    input: Tensor, bias: Tensor | None, residual: Tensor | None, seed: Tensor | None, activation: str, p: float
) -> Tensor:
    values = ACTIVATIONS[activation](upcast(input) if bias is None else upcast(input) + bias)
    if seed is not None:
        values = drop(values, seed, p, input.numel() if bias is None else input.shape[-1])
    if residual is None:
        return values.to(input.dtype)
    return (values + residual).to(torch.promote_types(input.dtype, residual.dtype))
