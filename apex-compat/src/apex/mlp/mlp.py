"""`MLP`, its function, and the Function whose two halves some programs call themselves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import mlp_cuda
from torchweld._interop import refuse_double_backward, refuse_scripting, unaliased
from torchweld.functional import mlp

_CODES = {"none": 0, "relu": 1, "sigmoid": 2}


class MlpFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: int, activation: int, *args: Tensor) -> Tensor:
        out, workspace = mlp_cuda.forward(bias, activation, args)
        ctx.save_for_backward(out, workspace, *args)
        ctx.bias, ctx.activation = bias, activation
        return unaliased(out)

    @staticmethod
    def backward(ctx: Any, grad_o: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("MLP")
        out, workspace, *inputs = ctx.saved_tensors
        return None, None, *mlp_cuda.backward(ctx.bias, ctx.activation, grad_o, (out, workspace), inputs)


def mlp_function(bias: int, activation: int, input: Tensor, *parameters: Tensor) -> Tensor:
    weights, biases = mlp_cuda.layers_of(bias, activation, parameters)
    return mlp(input, weights, biases, mlp_cuda.ACTIVATIONS[activation], activate_last=True)


class MLP(torch.nn.Module):
    """The activation follows every layer, the last included."""

    __prepare_scriptable__ = refuse_scripting

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        if activation not in _CODES:
            raise TypeError(f"activation must be 'none', 'relu' or 'sigmoid', got {activation!r}")
        super().__init__()
        self.mlp_sizes, self.num_layers = list(mlp_sizes), len(mlp_sizes) - 1
        self.bias, self.activation = int(bias), _CODES[activation]
        for index, (inputs, outputs) in enumerate(itertools.pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{index}", torch.nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{index}", torch.nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers if self.bias else 0)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            torch.nn.init.xavier_normal_(weight)
        for bias in self.biases:
            torch.nn.init.normal_(bias, std=1 / math.sqrt(len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={list(_CODES)[self.activation]!r}"
