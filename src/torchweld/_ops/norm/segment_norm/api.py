"""The segmented layer norm: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._ops.norm.segment_norm import portable, reference
from torchweld._ops.norm.segment_norm.autograd import SegmentNorm


@recorded_as(portable.segment_layer_norm)
def segment_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    segments: int = 1,
    feature_dim: int = -1,
    activation: str = "identity",
) -> Tensor:
    """Layer norm of each of `segments` equal parts of the features, in the input's dtype.

    Args:
        input: `[..., features]`.
        weight: `[features]`.
        bias: `[features]`.
        eps: Added to each variance.
        segments: How many parts. It divides the features.
        feature_dim: -1, or 0 for an input of `[features, ...]`.
        activation: "identity" or "relu", which comes last.
    """
    check_float("input", input)
    check_choice("feature_dim", feature_dim, (-1, 0))
    check_choice("activation", activation, ("identity", "relu"))
    features = input.shape[feature_dim] if input.dim() else 0
    if segments < 1 or features == 0 or features % segments:
        raise ValueError(f"input's features must split into {segments} equal segments, got shape {tuple(input.shape)}")
    check_operand("weight", weight, (features,), input)
    check_operand("bias", bias, (features,), input)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    matrix = input.reshape(features, -1) if feature_dim == 0 else input.reshape(-1, features)
    run = SegmentNorm.apply if use_kernels(input) else reference.segment_norm
    options = feature_dim == 0, segments, eps * 1.0, activation == "relu"
    weight, bias = distinct(weight, bias)
    return run(matrix, weight, bias, options).reshape(input.shape)


class SegmentLayerNorm(torch.nn.Module):
    """`segment_layer_norm` with a learned `weight` and `bias` of `num_features` values, and that function's options."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        segments: int = 1,
        feature_dim: int = -1,
        activation: str = "identity",
    ) -> None:
        super().__init__()
        self.eps, self.segments, self.feature_dim, self.activation = eps, segments, feature_dim, activation
        self.weight = torch.nn.Parameter(torch.ones(num_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.zeros_like(self.weight))

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return segment_layer_norm(
            input, self.weight, self.bias, self.eps, segments=self.segments, feature_dim=self.feature_dim,
            activation=self.activation,
        )  # fmt: skip
