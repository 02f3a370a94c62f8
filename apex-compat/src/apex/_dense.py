"""The backward steps of dense layers, outside autograd."""

from typing import Any

import torch
from torch import Tensor

from torchweld._interop import as_matrix, input_gradient, pointwise_backward, product, upcast, use_kernels

_SLOPES: dict[str, Any] = {
    "identity": lambda grad, _: grad,
    "relu": lambda grad, saved: grad.where(saved > 0, 0.0),
    "sigmoid": torch.ops.aten.sigmoid_backward,
    "gelu_tanh": lambda grad, saved: torch.ops.aten.gelu_backward(grad, saved, approximate="tanh"),
}


def through_activation(grad: Tensor, saved: Tensor, activation: str, has_bias: bool) -> tuple[Tensor, Any]:
    """The gradient before an activation, and a bias's. `saved` is GELU's input, or another activation's output."""
    dtype = grad.dtype if has_bias else None
    if use_kernels(grad) and activation in ("relu", "gelu_tanh"):
        grads: Any = pointwise_backward(
            grad, input=saved, activation=activation, input_dtype=grad.dtype, bias_dtype=dtype
        )
        return grads[:2]
    grad = _SLOPES[activation](grad, saved)
    if has_bias and use_kernels(grad):
        return grad, pointwise_backward(grad, bias_dtype=dtype)[1]
    return grad, as_matrix(upcast(grad)).sum(0).to(grad.dtype) if has_bias else None


def through_product(grad: Tensor, input: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a linear layer's input and weight."""
    return input_gradient(grad, weight, grad.dtype), product(as_matrix(grad).t(), as_matrix(input), grad.dtype)
