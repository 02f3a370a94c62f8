"""Bias, activation, dropout and residual for tracers, TorchScript and exporters."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import activate, dropped, like


def bias_activation(
    input: Tensor, bias: Tensor | None, activation: str = "gelu", dropout_p: float = 0.0, training: bool = True
) -> Tensor:
    return like(dropped(activate(input if bias is None else input + bias, activation), dropout_p, training), input)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return F.dropout(input, p, training, inplace)


def dropout_add(
    input: Tensor, residual: Tensor, p: float = 0.5, training: bool = True, bias: Tensor | None = None
) -> Tensor:
    return residual + bias_activation(input, bias, "identity", p, training)
