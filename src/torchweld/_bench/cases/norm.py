"""LayerNorm, RMSNorm and their residual forms."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker

_EPS = 1e-5
# One tile, several pieces with a ragged end, a tiny row, and a row cut into slabs.
_SHAPES = [(9, 128), (5, 777), (3, 5), (2, 33000)]


def _inputs(make: Maker, rows: int, width: int, bias: bool = True, dtype: torch.dtype | None = None) -> Inputs:
    inputs = {"input": make(rows, width), "weight": make(width, mean=1.0, std=0.2, dtype=dtype)}
    return {**inputs, "bias": make(width, std=0.2, dtype=dtype)} if bias else inputs


def _residual_inputs(make: Maker, rows: int, width: int, bias: bool = True, dtype: torch.dtype | None = None) -> Inputs:
    return {**_inputs(make, rows, width, bias), "residual": make(rows, width, dtype=dtype), "input_bias": make(width)}


def _layer_norm(input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **options: Any) -> Tensor:
    return functional.layer_norm(input, input.shape[-1:], weight, bias, _EPS, **options)


def _plain_layer_norm(drop: Drop, input: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    wide = input if weight is None else input.to(weight.dtype)
    return F.layer_norm(wide, input.shape[-1:], weight, bias, _EPS).to(input.dtype)


def _rms_norm(input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return functional.rms_norm(input, input.shape[-1:], weight, _EPS, **options)


def _plain_rms_norm(drop: Drop, input: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(input, input.shape[-1:], weight, _EPS)


def _add_layer_norm(input: Tensor, residual: Tensor, **tensors: Any) -> Tensor:
    return functional.add_layer_norm(input, residual, input.shape[-1:], eps=_EPS, dropout_p=0.1, **tensors)


def _plain_add_layer_norm(drop: Drop, input: Tensor, residual: Tensor, input_bias: Tensor, **affine: Tensor) -> Tensor:
    return _plain_layer_norm(drop, residual + drop(input + input_bias, 0.1, input.shape[-1]), **affine)


def _add_rms_norm(input: Tensor, residual: Tensor, **tensors: Any) -> tuple[Tensor, Tensor]:
    shape = input.shape[-1:]
    return functional.add_rms_norm(input, residual, shape, eps=_EPS, residual_in_fp32=True, return_sum=True, **tensors)


def _plain_add_rms_norm(
    drop: Drop, input: Tensor, residual: Tensor, input_bias: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    total = residual + input + input_bias
    return _plain_rms_norm(drop, total, weight.to(total.dtype)).to(input.dtype), total


def _plain_from_output(drop: Drop, input: Tensor, weight: Tensor) -> Tensor:
    """Each step rounds to the input's dtype, as keeping the output instead of the input does."""
    return F.rms_norm(input, input.shape[-1:], None, _EPS) * weight


def _liger_layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(input, weight, bias, _EPS)


def _liger_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(input, weight, _EPS)


def _apex_layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_layer_norm_affine

    return fused_layer_norm_affine(input, weight, bias, weight.shape, _EPS)


def _apex_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(input, weight, weight.shape, _EPS)


_no_bias = functools.partial(_inputs, bias=False)
_fp32_affine = functools.partial(_inputs, dtype=torch.float32)
_from_output = functools.partial(_rms_norm, memory_efficient=True)
_LAYER_NORM = Case("layer_norm", _inputs, _layer_norm, _plain_layer_norm, _SHAPES, rowwise=True)
_RMS_NORM = Case("rms_norm", _no_bias, _rms_norm, _plain_rms_norm, _SHAPES, rowwise=True)
_ADD_LAYER_NORM = Case("add_layer_norm", _residual_inputs, _add_layer_norm, _plain_add_layer_norm, _SHAPES)
CASES = [
    _LAYER_NORM,
    _RMS_NORM,
    _ADD_LAYER_NORM,
    Case("layer_norm-bare", lambda make, *shape: {"input": make(*shape)}, _layer_norm, _plain_layer_norm, _SHAPES[:2]),
    Case("layer_norm-fp32-weight", _fp32_affine, _layer_norm, _plain_layer_norm, _SHAPES[:2]),
    Case("rms_norm-from-output", _no_bias, _from_output, _plain_from_output, _SHAPES[:2]),
    Case(
        "add_rms_norm-fp32-sum", functools.partial(_residual_inputs, bias=False, dtype=torch.float32),
        _add_rms_norm, _plain_add_rms_norm, _SHAPES, rowwise=True,
    ),
]  # fmt: skip

_LAYER_NORM_PEERS = {"liger": _liger_layer_norm, "apex": _apex_layer_norm}
BENCHMARKS = [
    *(
        op_benchmark(
            f"layernorm-{width // 1024}k", f"LayerNorm, {rows} x {width}", _LAYER_NORM, (rows, width),
            _LAYER_NORM_PEERS, bytes=10 * rows * width,
        )
        for rows, width in [(65536, 1024), (16384, 4096), (8192, 12288)]
    ),
    op_benchmark(
        "rmsnorm", "RMSNorm, 16384 x 4096", _RMS_NORM, (16384, 4096),
        {"liger": _liger_rms_norm, "apex": _apex_rms_norm}, bytes=10 * 16384 * 4096,
    ),
    op_benchmark(
        "layernorm-host", "LayerNorm, 512 x 1024, forward only", _LAYER_NORM, (512, 1024), _LAYER_NORM_PEERS,
        backward=False, clock="wall",
    ),
    op_benchmark(
        "add-layernorm", "bias, dropout, residual and LayerNorm, 65536 x 1024", _ADD_LAYER_NORM, (65536, 1024), {},
        bytes=16 * 65536 * 1024,
    ),
]  # fmt: skip
