"""The activations that the kernels know, in plain torch."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def _squared_relu(input: Tensor) -> Tensor:
    return F.relu(input).square()


def _quick_gelu(input: Tensor) -> Tensor:
    return input * torch.sigmoid(1.702 * input)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.positive,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "squared_relu": _squared_relu,
    "quick_gelu": _quick_gelu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "leaky_relu": F.leaky_relu,
}


def leaky_relu(negative_slope: float) -> str:
    """Adds a leaky ReLU of this slope to the activations, and returns its name. The kernels read the slope there."""
    name = f"leaky_relu:{float(negative_slope)}"
    ACTIVATIONS.setdefault(name, functools.partial(F.leaky_relu, negative_slope=negative_slope))
    return name
