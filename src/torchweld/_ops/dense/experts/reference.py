"""The experts in plain torch."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.precision import cast, compute_dtype
from torchweld._ops.dense.experts import portable


class Gate(NamedTuple):
    """What lies between an expert's two products. `routed_mlp` describes the fields."""

    activation: str = "silu"
    interleaved: bool = False
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __call__(self, projected: Tensor) -> Tensor:
        return portable.gate(projected, *self)


def _working_dtype(input: Tensor, dtype: torch.dtype) -> torch.dtype:
    """A card that is too old for the kernels still multiplies much faster in 16 bits."""
    return dtype if input.is_cuda else compute_dtype(dtype)


def routed_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate: Gate,
    dtype: torch.dtype,
) -> Tensor:
    working, summed = _working_dtype(input, dtype), compute_dtype(dtype)
    with torch.autocast(input.device.type, working, enabled=working != summed):
        return portable.routed_mlp(
            input.to(summed), gate_up_weight.to(working), down_weight.to(working), experts, weights.to(summed),
            gate.activation, gate_up_bias, down_bias, *gate[1:],
        ).to(dtype)  # fmt: skip


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    working = _working_dtype(input, dtype)
    with torch.autocast(input.device.type, enabled=False):
        return portable.grouped_linear(input.to(working), weight.to(working), offsets, cast(bias, working)).to(dtype)
