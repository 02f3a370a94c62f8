"""The scaled residual sum in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import drop


def scaled_residual(
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    seed: Tensor | None,
    factor: float,
    p: float,
    dtype: torch.dtype,
) -> Tensor:
    values = upcast(input) if bias is None else upcast(input) + bias
    if seed is not None:
        values = drop(values, seed, p, input.shape[-1])
    if gain is not None:
        values = values * gain
    if sample_scale is not None:
        values = values * sample_scale.view(-1, *[1] * (input.dim() - 1))
    return (values * factor + residual).to(dtype).contiguous()
