"""Linear layers and MLPs: checks, functions and module."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.checks import check_choice, check_float, check_operand, check_placed
from torchweld._core.portable import is_recording, recorded_as
from torchweld._core.precision import autocast_dtype
from torchweld._ops.dense.fp8.modules import fp8_mlp
from torchweld._ops.dense.linear import portable
from torchweld._ops.dense.linear.steps import activate_linear, project
from torchweld._ops.dense.pointwise.api import bias_activation


def check_linear(names: tuple[str, str], input: Tensor, width: int, weight: Tensor, bias: Tensor | None) -> None:
    """Checks a weight and a bias that will multiply `width` features of the input's dtype."""
    check_float(names[0], weight)
    check_placed(names[0], weight, (*weight.shape[:1], width), input.device)
    if (autocast_dtype(weight) or weight.dtype) != (autocast_dtype(input) or input.dtype):
        raise TypeError(f"{names[0]} must be {input.dtype} like the input, or autocast must be on, got {weight.dtype}")
    check_operand(names[1], bias, weight.shape[:1], input)


def check_features(input: Tensor) -> int:
    check_float("input", input)
    if input.dim() == 0:
        raise ValueError("input must have a feature dimension, got a scalar")
    return input.shape[-1]


@recorded_as(portable.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, main_grad: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`. Under autocast, its fp32 gradients come straight from the matrix products.

    Args:
        main_grad: An fp32 buffer of the weight's shape. Backward adds the weight's gradient to it, unrounded and in the
            same product, and gives `weight.grad` nothing.
    """
    check_linear(("weight", "bias"), input, check_features(input), weight, bias)
    if main_grad is not None:
        check_placed("main_grad", main_grad, weight.shape, input.device)
        if main_grad.dtype != torch.promote_types(weight.dtype, torch.float32) or main_grad.requires_grad:
            raise TypeError(f"main_grad must be a float32 buffer that needs no gradient, got {main_grad.dtype}")
    return project(input, weight, bias, main_grad=main_grad)


def _check_mlp(input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], activation: str) -> None:
    check_choice("activation", activation, ACTIVATIONS)
    if not weights or len(biases) != len(weights):
        raise ValueError(f"there must be at least one weight and as many biases, got {len(weights)} and {len(biases)}")
    width = check_features(input)
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        check_linear((f"weights[{index}]", f"biases[{index}]"), input, width, weight, bias)
        width = weight.shape[0]


@recorded_as(portable.mlp)
def mlp(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    activation: str = "relu",
    *,
    activate_last: bool = False,
    recompute: bool = False,
) -> Tensor:
    """Linear layers with an activation between them. Each bias, activation and bias gradient shares one pass.

    Args:
        input: `[..., features]`.
        weights: Each layer's `[out, in]` weight.
        biases: Each layer's bias, or None.
        activation: One of `bias_activation`'s. Two weights with "gelu" make dense + GELU + dense.
        activate_last: Apply the activation after the last layer too.
        recompute: Compute activations again in backward instead of keeping them. ReLU keeps only one tensor anyway.
    """
    biases = [None] * len(weights) if biases is None else biases
    _check_mlp(input, weights, biases, activation)
    last = len(weights) - 1
    if activation in ("relu", "identity"):
        for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            input = project(input, weight, bias, activation == "relu" and (index < last or activate_last))
        return input
    # A bias that an activation follows is added in the activation's pass.
    own_bias = [bias if index == last and not activate_last else None for index, bias in enumerate(biases)]
    hidden = project(input, weights[0], own_bias[0])
    for index in range(1, last + 1):
        hidden = activate_linear(
            hidden, activation, weights[index], own_bias[index], input_bias=biases[index - 1], recompute=recompute
        )
    return bias_activation(hidden, biases[last], activation) if activate_last else hidden


class MLP(torch.nn.Module):
    """`mlp` with its own layers.

    Args:
        sizes: The input's features, then each layer's outputs.
        bias: Whether the layers have biases.
        activation: One of `bias_activation`'s.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        activate_last: Apply the activation after the last layer too.
        recompute: Compute activations again in backward instead of keeping them.
        fp8: Multiply in FP8, as `accelerate` does, in the last layer too. A layer too narrow to gain warns once.

    Attributes:
        layers: The `torch.nn.Linear` layers. They hold the parameters and are not called.
    """

    fp8 = False  # For older pickles.

    def __init__(
        self,
        sizes: Sequence[int],
        bias: bool = True,
        activation: str = "relu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activate_last: bool = False,
        recompute: bool = False,
        fp8: bool = False,
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        if len(sizes) < 2:
            raise ValueError(f"sizes must hold an input size and at least one more, got {list(sizes)}")
        super().__init__()
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(*pair, bias, device, dtype) for pair in itertools.pairwise(sizes)
        )
        self.activation, self.activate_last, self.recompute, self.fp8 = activation, activate_last, recompute, fp8

    def forward(self, input: Tensor) -> Tensor:
        weights: list[Tensor] = []
        biases: list[Tensor | None] = []
        for layer in self.layers:
            weights.append(layer.weight)  # type: ignore[arg-type]
            biases.append(layer.bias)  # type: ignore[arg-type]
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only this form.
            if self.fp8 and not is_recording():
                _check_mlp(input, weights, biases, self.activation)
                return fp8_mlp(self, input, weights, biases, self.activation, self.activate_last)
        return mlp(input, weights, biases, self.activation, activate_last=self.activate_last, recompute=self.recompute)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, activate_last={self.activate_last}"
