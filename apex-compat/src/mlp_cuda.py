"""The extension behind `apex.mlp`. The inputs are the features, then the weights, then any biases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex._dense import through_activation, through_product
from torchweld._interop import as_matrix, check_linear, product_into

ACTIVATIONS = ("identity", "relu", "sigmoid")
_ALIGNMENT = 64  # Elements. cuBLAS is slower on matrices that start anywhere.


def layers_of(use_bias: int, activation: int, parameters: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Any]]:
    if activation not in range(len(ACTIVATIONS)):
        raise TypeError(f"activation must be 0 (none), 1 (ReLU) or 2 (sigmoid), got {activation!r}")
    if not parameters or (use_bias and len(parameters) % 2):
        raise ValueError(f"there must be weights and, with use_bias, as many biases, got {len(parameters)} tensors")
    depth = len(parameters) // 2 if use_bias else len(parameters)
    return parameters[:depth], parameters[depth:] or [None] * depth


def _spans(rows: int, weights: Sequence[Tensor]) -> list[int]:
    return [-(-rows * len(weight) // _ALIGNMENT) * _ALIGNMENT for weight in weights[:-1]]


def _outputs(rows: int, weights: Sequence[Tensor], out: Tensor, workspace: Tensor) -> list[Tensor]:
    """Every layer's. The workspace holds all but the last."""
    parts = zip(workspace.split(_spans(rows, weights)) if weights[1:] else (), weights, strict=False)
    return [*(part[: rows * len(weight)].view(rows, len(weight)) for part, weight in parts), as_matrix(out)]


@torch.no_grad()
def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    weights, biases = layers_of(use_bias, activation, inputs[1:])
    hidden = as_matrix(inputs[0])
    out = hidden.new_empty(*inputs[0].shape[:-1], len(weights[-1]))
    workspace = hidden.new_empty(sum(_spans(len(hidden), weights)))
    for weight, bias, result in zip(weights, biases, _outputs(len(hidden), weights, out, workspace), strict=True):
        check_linear(("a weight", "a bias"), hidden, hidden.shape[1], weight, bias)
        product_into(result, hidden, weight.t(), bias, relu=activation == 1)
        if activation == 2:
            result.sigmoid_()
        elif activation == 1 and bias is None:
            result.relu_()
        hidden = result
    return [out, workspace]


@torch.no_grad()
def backward(
    use_bias: int, activation: int, grad_output: Tensor, forward_outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    weights, _ = layers_of(use_bias, activation, inputs[1:])
    grad = as_matrix(grad_output)
    values = [as_matrix(inputs[0]), *_outputs(len(grad), weights, *forward_outputs)]
    grad_weights: list[Tensor] = []
    grad_biases: list[Tensor] = []
    for index in reversed(range(len(weights))):
        grad, grad_bias = through_activation(grad, values[index + 1], ACTIVATIONS[activation], bool(use_bias))
        grad, grad_weight = through_product(grad, values[index], weights[index])
        grad_weights.insert(0, grad_weight)
        grad_biases.insert(0, grad_bias)
    return [grad.view(inputs[0].shape), *grad_weights, *(grad_biases if use_bias else ())]
