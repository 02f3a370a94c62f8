"""LayerNorm, RMSNorm and their residual forms: checks, functions and modules."""

import functools
import math
from collections.abc import Sequence
from typing import Any, no_type_check

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float, check_float_dtype, check_operand, check_probability
from torchweld._core.library import distinct
from torchweld._core.portable import is_recording, keyword_only, recorded_as
from torchweld._core.precision import autocast_dtype, compute_dtype
from torchweld._core.random import draw_seed
from torchweld._core.sharding import is_sharded
from torchweld._core.versions import gpu_autocast_upcasts
from torchweld._ops.norm.layer_norm import portable, reference
from torchweld._ops.norm.layer_norm.autograd import Form, Norm
from torchweld._ops.norm.layer_norm.sharded import on_own_rows

_AUTOCAST_UPCASTS = {True: gpu_autocast_upcasts("layer_norm"), False: gpu_autocast_upcasts("rms_norm")}


def normalize(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    residual_in_fp32: bool = False,
    return_sum: bool = False,
    shard: int = 0,
) -> Any:
    """Every form of the norm.

    With `return_sum` and no residual the sum is the input, passed through, so that backward adds the gradient of a
    residual branch in its one pass. `shard` gives each part of a DTensor a dropout mask of its own.
    """
    check_float("input", input)
    features = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    dims = len(features)
    if dims == 0 or input.shape[-dims:] != features:
        raise ValueError(f"input must end in normalized_shape {features}, got shape {tuple(input.shape)}")
    check_operand("weight", weight, features, input)
    check_operand("bias", bias, features, input)
    sum_dtype = input.dtype
    if residual is not None:
        check_operand("residual", residual, input.shape, input)
        check_operand("input_bias", input_bias, features, input)
        sum_dtype = torch.promote_types(input.dtype, residual.dtype)
    if is_sharded(input):
        run = functools.partial(
            normalize, normalized_shape=features, eps=eps, center=center, out_dtype=out_dtype, p=p,
            memory_efficient=memory_efficient, residual_in_fp32=residual_in_fp32, return_sum=return_sum,
        )  # fmt: skip
        return on_own_rows(run, dims, (input, residual), weight=weight, bias=bias, input_bias=input_bias)
    if eps is None:
        eps = torch.finfo(compute_dtype(sum_dtype)).eps
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if out_dtype is not None:
        check_float_dtype("out_dtype", out_dtype)
    elif input.is_cuda and _AUTOCAST_UPCASTS[center] and autocast_dtype(input) is not None:
        out_dtype = torch.float32
    else:
        out_dtype = input.dtype if residual_in_fp32 else sum_dtype
    if residual_in_fp32:
        sum_dtype = compute_dtype(sum_dtype)
    seed = draw_seed(input.device) if p > 0 else None
    if seed is not None and shard:
        seed = seed + shard

    if use_kernels(input) and torch.float64 not in (sum_dtype, out_dtype):
        form = Form(dims, eps, center, p, out_dtype, sum_dtype, return_sum, memory_efficient)
        return Norm.apply(*distinct(input, input_bias, residual, weight, bias), seed, form)
    if residual is not None:
        input = reference.add(input, input_bias, residual, seed, p, math.prod(features), sum_dtype)
    out = reference.norm(input, weight, bias, dims, eps, center, out_dtype)
    return (out, input) if return_sum else out


@recorded_as(portable.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, with any mix of input and weight dtypes.

    Args:
        out_dtype: The output's dtype. By default torch's: the input's, or fp32 under GPU autocast.
        memory_efficient: Keep the output for backward instead of the input. That frees one tensor when the next op
            keeps the output anyway. Backward then divides by `weight`, so gradients lose accuracy where a weight is
            tiny beside its bias, and a weight that is exactly 0 gets a zero gradient.
    """
    return normalize(input, None, normalized_shape, weight, bias, eps, True, out_dtype, memory_efficient)


@recorded_as(portable.rms_norm)
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the `out_dtype` and `memory_efficient` of `layer_norm`.

    Args:
        bias: Of `normalized_shape`, added after the weight.
    """
    return normalize(input, None, normalized_shape, weight, bias, eps, False, out_dtype, memory_efficient)


@recorded_as(portable.add_layer_norm)
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    input_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    training: bool = True,
    residual_in_fp32: bool = False,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Any:
    """`layer_norm(residual + dropout(input + input_bias))` in one kernel each way.

    The arguments not listed here are those of `layer_norm`.

    Args:
        residual: Of the input's shape. The sum has the wider of their dtypes.
        input_bias: Of `normalized_shape`: the bias of the layer that made the input.
        dropout_p: The share of `input + input_bias` that is dropped.
        training: If False, there is no dropout.
        residual_in_fp32: Keep the sum in fp32, and give the output the input's dtype.
        return_sum: Return `(output, sum)`. In a pre-norm model the sum is the next residual.
    """
    check_float("residual", residual)
    check_probability("dropout_p", dropout_p)
    return normalize(
        input, residual, normalized_shape, weight, bias, eps, True, out_dtype, memory_efficient,
        input_bias, dropout_p if training else 0.0, residual_in_fp32, return_sum,
    )  # fmt: skip


@recorded_as(portable.add_rms_norm)
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    input_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    training: bool = True,
    residual_in_fp32: bool = False,
    return_sum: bool = False,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Any:
    """`rms_norm(residual + dropout(input + input_bias))`, with the options of `add_layer_norm`."""
    check_float("residual", residual)
    check_probability("dropout_p", dropout_p)
    return normalize(
        input, residual, normalized_shape, weight, bias, eps, False, out_dtype, memory_efficient,
        input_bias, dropout_p if training else 0.0, residual_in_fp32, return_sum,
    )  # fmt: skip


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `layer_norm`, with that function's `memory_efficient`."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        return layer_norm(input, shape, self.weight, self.bias, self.eps, memory_efficient=self.memory_efficient)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `rms_norm`, with that function's `memory_efficient`."""

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.memory_efficient = memory_efficient

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, memory_efficient=self.memory_efficient)


class _AddNorm(torch.nn.Module):
    """Makes the norm that follows it in the bases take a residual."""

    __constants__ = ("normalized_shape", "eps", "elementwise_affine", "return_sum")

    def __init__(
        self, *args: Any, dropout: float = 0.0, residual_in_fp32: bool = False, return_sum: bool = False, **kwargs: Any
    ) -> None:
        check_probability("dropout", dropout)
        super().__init__(*args, **kwargs)
        self.dropout, self.residual_in_fp32, self.return_sum = dropout, residual_in_fp32, return_sum

    def _portable_norm(self, total: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        raise NotImplementedError

    # TorchScript finds the result's type from `return_sum`, a constant, only if none is written.
    @no_type_check
    @keyword_only("input_bias")
    def forward(self, input: Tensor, residual: Tensor, input_bias: Tensor | None = None):  # noqa: ANN202
        if torch.jit.is_scripting() or is_recording():
            total = portable.add(input, residual, input_bias, self.dropout * 1.0, self.training, self.residual_in_fp32)
            out = self._portable_norm(total, portable.normalized_dtype(input, self.residual_in_fp32, None))
            if self.return_sum:
                return out, total
            return out
        norm: Any = self
        check_float("residual", residual)
        center = isinstance(self, LayerNorm)
        return normalize(
            input, residual, norm.normalized_shape, norm.weight, norm.bias if center else None, norm.eps, center,
            None, norm.memory_efficient, input_bias, self.dropout if self.training else 0.0,
            self.residual_in_fp32, self.return_sum,
        )  # fmt: skip


class AddLayerNorm(_AddNorm, LayerNorm):  # type: ignore[misc]
    """`add_layer_norm` as a module, with the arguments and state of `LayerNorm`.

    Call it as `norm(input, residual, input_bias=None)`.

    Args:
        dropout: The share of the input that is dropped in training.
        residual_in_fp32: Keep the sum in fp32, and give the output the input's dtype.
        return_sum: Return `(output, sum)`.
    """

    def _portable_norm(self, total: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return layer_norm(total, self.normalized_shape, self.weight, self.bias, self.eps, out_dtype=out_dtype)


class AddRMSNorm(_AddNorm, RMSNorm):  # type: ignore[misc]
    """`add_rms_norm` as a module, with the arguments and state of `RMSNorm` and the additions of `AddLayerNorm`."""

    def _portable_norm(self, total: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return rms_norm(total, self.normalized_shape, self.weight, self.eps, out_dtype=out_dtype)
