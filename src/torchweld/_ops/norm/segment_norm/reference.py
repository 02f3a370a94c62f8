"""The segmented layer norm in plain torch."""

from torch import Tensor

from torchweld._ops.norm.layer_norm.reference import norm


def segment_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[bool, int, float, bool]
) -> Tensor:
    first, segments, eps, relu = options
    weight, bias = (None if tensor is None else tensor.reshape(segments, -1) for tensor in (weight, bias))
    rows = (input.t() if first else input).unflatten(1, (segments, -1))
    out = norm(rows, weight, bias, 1, eps, True, input.dtype).flatten(1)
    out = out.relu() if relu else out
    return out.t().contiguous() if first else out
