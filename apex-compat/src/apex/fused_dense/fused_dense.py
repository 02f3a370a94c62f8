"""The layers start as `torch.nn.Linear` does."""

import torch
from torch import Tensor

from torchweld.functional import linear as fused_dense_function
from torchweld.functional import mlp


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    return mlp(input, [weight1, weight2], [bias1, bias2], "gelu_tanh")


class FusedDense(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_function(input, self.weight, self.bias)


class FusedDenseGeluDense(torch.nn.Module):
    def __init__(self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.intermediate_features = in_features, intermediate_features
        self.out_features = out_features
        first = torch.nn.Linear(in_features, intermediate_features, bias)
        second = torch.nn.Linear(intermediate_features, out_features, bias)
        self.weight1, self.bias1, self.weight2, self.bias2 = first.weight, first.bias, second.weight, second.bias

    def forward(self, input: Tensor) -> Tensor:
        return fused_dense_gelu_dense_function(input, self.weight1, self.bias1, self.weight2, self.bias2)
