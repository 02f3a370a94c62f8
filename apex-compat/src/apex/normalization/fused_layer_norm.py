"""The norms as Functions, functions and modules."""

from typing import Any

import torch
from torch import Tensor

from apex.amp._amp_state import _amp_state
from apex.normalization._passes import NormFunction, Shape, features_of, forward_and_save, output_dtype
from torchweld._interop import autocast_dtype, is_known
from torchweld.functional import layer_norm, rms_norm


class FusedLayerNormAffineFunction(NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return forward_and_save(ctx, (input, weight, bias), normalized_shape, eps, memory_efficient, True)


class FusedLayerNormAffineMixedDtypesFunction(NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return forward_and_save(ctx, (input, weight, bias), normalized_shape, eps, memory_efficient, True, True)


class FusedLayerNormFunction(NormFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return forward_and_save(ctx, (input, None, None), normalized_shape, eps, memory_efficient, True)


class FusedRMSNormAffineFunction(NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return forward_and_save(ctx, (input, weight, None), normalized_shape, eps, memory_efficient, False)


class FusedRMSNormAffineMixedDtypesFunction(NormFunction):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return forward_and_save(ctx, (input, weight, None), normalized_shape, eps, memory_efficient, False, True)


class FusedRMSNormFunction(NormFunction):
    @staticmethod
    def forward(ctx: Any, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False) -> Tensor:
        return forward_and_save(ctx, (input, None, None), normalized_shape, eps, memory_efficient, False)


def out_dtype(input: Tensor, weight: Tensor | None, mixed: bool) -> torch.dtype | None:
    """Apex's norms follow torch's autocast down to 16 bits, but not the casts of its own O1."""
    if not is_known(input):
        return weight.dtype if mixed and weight is not None else None
    if not torch.jit.is_scripting():
        narrow = None if _amp_state.handle.is_active() else autocast_dtype(input)
        if narrow is not None:
            return narrow
    return output_dtype(input, weight, mixed)


def _options(input: Tensor, weight: Tensor | None, memory_efficient: bool, mixed: bool = False) -> dict[str, Any]:
    return {"out_dtype": out_dtype(input, weight, mixed), "memory_efficient": memory_efficient}


def fused_layer_norm_affine(
    input: Tensor, weight: Any, bias: Any, normalized_shape: Any, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """It also takes the order of 2020, in which the shape comes second."""
    if isinstance(weight, int | tuple | list):
        normalized_shape, weight, bias = weight, bias, normalized_shape
    return layer_norm(input, normalized_shape, weight, bias, eps, **_options(input, weight, memory_efficient))


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    return layer_norm(input, normalized_shape, weight, bias, eps, **_options(input, weight, memory_efficient, True))


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return rms_norm(input, normalized_shape, weight, eps, **_options(input, weight, memory_efficient))


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return rms_norm(input, normalized_shape, weight, eps, **_options(input, weight, memory_efficient, True))


def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    return fused_rms_norm_affine(input, weight, normalized_shape, eps)


class _Norm(torch.nn.Module):
    """As in Apex it is no `torch.nn.LayerNorm`, which callers test for when they choose weight decay."""

    __constants__ = ("_is_mixed",)
    _is_mixed = False
    _parameter_values: tuple[tuple[str, float], ...]
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = torch.Size(features_of(normalized_shape)), eps
        self.elementwise_affine, self.memory_efficient = elementwise_affine, memory_efficient
        for name, _ in self._parameter_values:
            value = torch.nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, value)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"memory_efficient": False, **state})  # Whole models pickled before that option.

    def reset_parameters(self) -> None:
        for name, value in self._parameter_values if self.elementwise_affine else ():
            torch.nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        return f"{tuple(self.normalized_shape)}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    _parameter_values = ("weight", 1.0), ("bias", 0.0)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(
            input, self.normalized_shape, self.weight, self.bias, self.eps,
            out_dtype=out_dtype(input, self.weight, self._is_mixed), memory_efficient=self.memory_efficient,
        )  # fmt: skip


class FusedRMSNorm(_Norm):
    _parameter_values = (("weight", 1.0),)

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(
            input, self.normalized_shape, self.weight, self.eps,
            out_dtype=out_dtype(input, self.weight, self._is_mixed), memory_efficient=self.memory_efficient,
        )  # fmt: skip


class _Mixed(_Norm):
    _is_mixed = True

    def __init__(
        self, normalized_shape: Shape, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        if not kwargs.get("elementwise_affine", True):
            raise RuntimeError(f"{type(self).__name__} takes its dtype from its weight, so it must have one")
        super().__init__(normalized_shape, eps, True, memory_efficient)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """The output has the weight's dtype."""


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """The output has the weight's dtype."""
