"""The norms for tracers, TorchScript and exporters."""

# `BroadcastingList` is how TorchScript takes one integer or several.
# mypy: disable-error-code="valid-type"

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._jit_internal import BroadcastingList1  # type: ignore[attr-defined]

from torchweld._core.portable import (
    as_sizes,
    autocasts,
    dropped,
    dtypes_differ,
    is_known,
    is_tracing_for_onnx,
    like,
    optional_like,
    recordable,
    with_dtype,
)
from torchweld._core.precision import upcast


def norm_input(input: Tensor, weight: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    """Torch's norms take one dtype, so a mix is computed in fp32."""
    if dtypes_differ(weight, input) or dtypes_differ(bias, input):
        return upcast(input)
    return upcast(input) if out_dtype is not None and is_known(input) and out_dtype != input.dtype else input


def norm_output(out: Tensor, input: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """Under autocast on a GPU it stays as torch's norm gave it, which is mostly fp32."""
    if out_dtype is not None:
        return with_dtype(out, out_dtype)
    return out if autocasts(input) and input.is_cuda else like(out, input)


def layer_norm(
    input: Tensor,
    normalized_shape: BroadcastingList1[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    values = norm_input(input, weight, bias, out_dtype)
    weight, bias = optional_like(weight, values), optional_like(bias, values)
    return norm_output(F.layer_norm(values, as_sizes(normalized_shape), weight, bias, eps), input, out_dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: BroadcastingList1[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    values, sizes = norm_input(input, weight, bias, out_dtype), as_sizes(normalized_shape)
    if is_tracing_for_onnx():  # Neither exporter has a rule for `rms_norm` on a GPU.
        values = upcast(values)
        default = 2.0**-52 if values.dtype == torch.float64 else 2.0**-23
        squares = (values * values).mean([-1 - axis for axis in range(len(sizes))], keepdim=True)
        out = values * torch.rsqrt(squares + (default if eps is None else eps))
        out = out if weight is None else out * weight
    else:
        out = torch.rms_norm(values, sizes, optional_like(weight, values), eps)
    out = out if bias is None else out + bias
    return norm_output(out, input, out_dtype)


@recordable
def add(input: Tensor, residual: Tensor, input_bias: Tensor | None, p: float, training: bool, in_fp32: bool) -> Tensor:
    branch = upcast(input) if in_fp32 else input
    if input_bias is not None:
        branch = like(branch + input_bias, branch)
    return residual + dropped(branch, p, training)


def normalized_dtype(input: Tensor, in_fp32: bool, out_dtype: torch.dtype | None) -> torch.dtype | None:
    """With the sum kept in fp32, the output has the input's dtype."""
    if out_dtype is None and in_fp32 and not (autocasts(input) and input.is_cuda):
        return input.dtype
    return out_dtype


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: BroadcastingList1[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    input_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    training: bool = True,
    residual_in_fp32: bool = False,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = add(input, residual, input_bias, dropout_p, training, residual_in_fp32)
    out = layer_norm(total, normalized_shape, weight, bias, eps, normalized_dtype(input, residual_in_fp32, out_dtype))
    if return_sum:
        return out, total
    return out


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: BroadcastingList1[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    training: bool = True,
    residual_in_fp32: bool = False,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    total = add(input, residual, input_bias, dropout_p, training, residual_in_fp32)
    out = rms_norm(total, normalized_shape, weight, eps, bias, normalized_dtype(input, residual_in_fp32, out_dtype))
    if return_sum:
        return out, total
    return out
