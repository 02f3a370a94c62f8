"""The segmented layer norm for tracers, TorchScript and exporters."""

from torch import Tensor

from torchweld._core.portable import like
from torchweld._ops.norm.channel_norm.portable import group_norm


def segment_layer_norm(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    segments: int = 1,
    feature_dim: int = -1,
    activation: str = "identity",
) -> Tensor:
    rows = input.transpose(feature_dim, -1)
    out = group_norm(rows.reshape(-1, rows.size(-1), 1), segments, weight, bias, eps, activation)
    return like(out.reshape_as(rows).transpose(feature_dim, -1).contiguous(), input)
