"""Torch's convolution, kept clear of two faults in its CPU library."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import autocast_dtype, cast

_BY_DIMS: dict[int, Callable[..., Tensor]] = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_WIDEST_CPU_VECTOR = 16


def convolve(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int = 1
) -> Tensor:
    """In as many dimensions as the filters have."""
    dims = weight.dim() - 2
    if input.is_cpu and weight.shape[1] < _WIDEST_CPU_VECTOR and weight.shape[2:] == (1,) * dims:
        steps = _for_each_axis(stride, dims)
        is_strided = len(steps) == dims and min(steps) > 0 and max(steps) > 1
        if is_strided and set(_for_each_axis(padding, dims)) <= {0, "valid"}:
            # Where it applies this stride itself, to channels that fill no vector, oneDNN writes out of bounds for the
            # filters' gradient: https://github.com/uxlfoundation/oneDNN/issues/6035
            visited: tuple[Any, ...] = (..., *(slice(None, None, step) for step in steps))
            input, stride = input[visited].clone(), 1  # Torch may not tell that a view with gaps is channels-last.
    if input.is_cpu and dims == 3 and {autocast_dtype(one) or one.dtype for one in (input, weight)} == {torch.bfloat16}:
        # In bf16, oneDNN gives the filters of a shallow, padded volume a gradient from unwritten memory.
        operands = [cast(cast(one, torch.bfloat16), torch.float32) for one in (input, weight, bias)]
        with torch.autocast("cpu", enabled=False):
            return _BY_DIMS[dims](*operands, stride, padding, dilation, groups).bfloat16()
    return _BY_DIMS[dims](input, weight, bias, stride, padding, dilation, groups)


def _for_each_axis(option: Any, dims: int) -> Sequence[Any]:
    values = option if isinstance(option, tuple | list) else [option]
    return values * dims if len(values) == 1 else values
