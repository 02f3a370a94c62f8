"""Megatron's causal softmax."""

from torch import Tensor

from scaled_softmax_cuda import backward
from torchweld.functional import masked_softmax

__all__ = ["backward", "forward"]


def forward(input: Tensor, scale_factor: float | Tensor) -> Tensor:
    return masked_softmax(input.detach(), None, float(scale_factor), is_causal=True)
