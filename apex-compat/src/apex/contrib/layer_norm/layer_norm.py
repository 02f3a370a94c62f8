"""`FastLayerNorm` and its Function."""

from typing import Any

import torch
from torch import Tensor

from apex.normalization._passes import NormFunction, forward_and_save
from apex.normalization.fused_layer_norm import out_dtype
from torchweld.functional import layer_norm


class FastLayerNormFN(NormFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return forward_and_save(ctx, (x, gamma, beta), gamma.shape, epsilon, memory_efficient, True, True)


def _fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    dtype = out_dtype(x, weight, True)
    return layer_norm(x, weight.shape, weight, bias, epsilon, out_dtype=dtype, memory_efficient=memory_efficient)


class FastLayerNorm(torch.nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon, self.memory_efficient = eps, memory_efficient
        self.weight, self.bias = (torch.nn.Parameter(torch.empty(hidden_size)) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return _fast_layer_norm(x, self.weight, self.bias, self.epsilon, self.memory_efficient)
