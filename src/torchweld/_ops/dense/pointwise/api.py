"""Bias + activation, dropout, and dropout + residual: checks, functions and modules."""

import torch
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand, check_probability
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._core.random import draw_seed
from torchweld._ops.dense.pointwise import portable, reference
from torchweld._ops.dense.pointwise.autograd import Pointwise


def _pointwise(input: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str, p: float) -> Tensor:
    check_float("input", input)
    if bias is not None and input.dim() == 0:
        raise ValueError("input must have at least one dimension to take a bias")
    check_operand("bias", bias, input.shape[-1:], input)
    check_operand("residual", residual, input.shape, input)
    if bias is None and _is_channels_last(input):
        residual = None if residual is None else residual.movedim(1, -1)
        return _run(input.movedim(1, -1), None, residual, activation, p).movedim(-1, 1)
    return _run(input, bias, residual, activation, p)


def _is_channels_last(input: Tensor) -> bool:
    return input.dim() > 3 and not input.is_contiguous() and input.movedim(1, -1).is_contiguous()


def _run(input: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str, p: float) -> Tensor:
    seed = draw_seed(input.device) if p > 0 else None
    if use_kernels(input) and (residual is None or residual.dtype != torch.float64):
        return Pointwise.apply(*distinct(input, bias, residual), seed, activation, p)
    return reference.pointwise(input, bias, residual, seed, activation, p)


@recorded_as(portable.bias_activation)
def bias_activation(
    input: Tensor, bias: Tensor | None, activation: str = "gelu", *, dropout_p: float = 0.0, training: bool = True
) -> Tensor:
    """`dropout(activation(input + bias))` in the input's dtype. Backward sums the bias gradient in its one pass.

    Args:
        input: `[..., features]`.
        bias: `[features]`, or None.
        activation: "gelu" (exact), "gelu_tanh", "quick_gelu", "relu", "squared_relu", "relu6", "leaky_relu" (with a
            slope of 0.01), "hardswish", "silu", "sigmoid", "tanh" or "identity".
        dropout_p: The share of the result that is dropped.
        training: If False, there is no dropout.
    """
    check_choice("activation", activation, ACTIVATIONS)
    check_probability("dropout_p", dropout_p)
    return _pointwise(input, bias, None, activation, dropout_p if training else 0.0)


@recorded_as(portable.dropout)
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout` that stores no mask: backward rebuilds it from a seed.

    The masks follow torch's generator but are not torch's masks. The share dropped is `p` to within 2^-17.
    """
    check_probability("p", p)
    if p == 0 or not training:
        return input
    out = _pointwise(input, None, None, "identity", p)
    return input.copy_(out) if inplace else out


@recorded_as(portable.dropout_add)
def dropout_add(
    input: Tensor, residual: Tensor, p: float = 0.5, training: bool = True, *, bias: Tensor | None = None
) -> Tensor:
    """`residual + dropout(input + bias)`, in the wider of the input's and the residual's dtypes.

    Args:
        input: `[..., features]`.
        residual: Of the input's shape.
        p: The share that is dropped.
        training: If False, there is no dropout.
        bias: `[features]`.
    """
    check_float("residual", residual)
    check_probability("p", p)
    return _pointwise(input, bias, residual, "identity", p if training else 0.0)


class BiasActivation(torch.nn.Module):
    """`bias_activation` with a learned `bias` of `num_features` values, which start at zero."""

    def __init__(
        self,
        num_features: int,
        activation: str = "gelu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__()
        self.activation = activation
        self.bias = torch.nn.Parameter(torch.zeros(num_features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return bias_activation(input, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{len(self.bias)}, activation={self.activation!r}"


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` on `dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p * 1.0, self.training, self.inplace)
