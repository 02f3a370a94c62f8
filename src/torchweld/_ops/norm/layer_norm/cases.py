"""Cases of LayerNorm, RMSNorm and their residual forms."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.norm.layer_norm import api

EPS = 1e-5
# One tile, several pieces with a ragged end, a tiny row, and a row cut into slabs.
_SHAPES = [(9, 128), (5, 777), (3, 5), (2, 33000)]


def _inputs(make: Maker, rows: int, width: int, bias: bool = True, dtype: torch.dtype | None = None) -> Inputs:
    inputs = {"input": make(rows, width), "weight": make(width, mean=1.0, std=0.2, dtype=dtype)}
    return {**inputs, "bias": make(width, std=0.2, dtype=dtype)} if bias else inputs


def _residual_inputs(make: Maker, rows: int, width: int, bias: bool = True, dtype: torch.dtype | None = None) -> Inputs:
    return {**_inputs(make, rows, width, bias), "residual": make(rows, width, dtype=dtype), "input_bias": make(width)}


def _layer_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **options: Any) -> Tensor:
    return api.layer_norm(input, input.shape[-1:], weight, bias, EPS, **options)


def _plain_layer_norm(drop: Drop, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    wide = input if weight is None else input.to(weight.dtype)
    return F.layer_norm(wide, input.shape[-1:], weight, bias, EPS).to(input.dtype)


def _rms_norm(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return api.rms_norm(input, input.shape[-1:], weight, EPS, **options)


def _plain_rms_norm(drop: Drop, input: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(input, input.shape[-1:], weight, EPS)


def _add_layer_norm(input: Tensor, residual: Tensor, **tensors: Any) -> Tensor:
    return api.add_layer_norm(input, residual, input.shape[-1:], eps=EPS, dropout_p=0.1, **tensors)


def _plain_add_layer_norm(drop: Drop, input: Tensor, residual: Tensor, input_bias: Tensor, **affine: Tensor) -> Tensor:
    return _plain_layer_norm(drop, residual + drop(input + input_bias, 0.1, input.shape[-1]), **affine)


def _add_rms_norm(input: Tensor, residual: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
    shape = input.shape[-1:]
    return api.add_rms_norm(input, residual, shape, eps=EPS, residual_in_fp32=True, return_sum=True, **tensors)


def _plain_add_rms_norm(
    drop: Drop, input: Tensor, residual: Tensor, input_bias: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    total = residual + input + input_bias
    return _plain_rms_norm(drop, total, weight.to(total.dtype)).to(input.dtype), total


def _plain_from_output(drop: Drop, input: Tensor, weight: Tensor) -> Tensor:
    """Each step rounds to the input's dtype, as keeping the output instead of the input does."""
    return F.rms_norm(input, input.shape[-1:], None, EPS) * weight


_no_bias = functools.partial(_inputs, bias=False)
_fp32_affine = functools.partial(_inputs, dtype=torch.float32)
_from_output = functools.partial(_rms_norm, memory_efficient=True)
CASES = [
    Case("layer_norm", _inputs, _layer_norm, _plain_layer_norm, _SHAPES),
    Case("rms_norm", _no_bias, _rms_norm, _plain_rms_norm, _SHAPES),
    Case("add_layer_norm", _residual_inputs, _add_layer_norm, _plain_add_layer_norm, _SHAPES),
    Case("layer_norm-bare", lambda make, *shape: {"input": make(*shape)}, _layer_norm, _plain_layer_norm, _SHAPES[:2]),
    Case("layer_norm-fp32-weight", _fp32_affine, _layer_norm, _plain_layer_norm, _SHAPES[:2]),
    Case("rms_norm-from-output", _no_bias, _from_output, _plain_from_output, _SHAPES[:2]),
    Case(
        "add_rms_norm-fp32-sum", functools.partial(_residual_inputs, bias=False, dtype=torch.float32),
        _add_rms_norm, _plain_add_rms_norm, _SHAPES,
    ),
]  # fmt: skip
