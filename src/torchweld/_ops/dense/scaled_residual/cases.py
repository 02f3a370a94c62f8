"""The case of the scaled residual sum."""

from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.dense.scaled_residual.api import scaled_residual


def _inputs(make: Maker, samples: int, rows: int, width: int) -> Inputs:
    return {
        "input": make(samples, rows, width),
        "residual": make(samples, rows, width),
        "bias": make(width),
        "gain": make(width),
        "sample_scale": make.chance(0.7, samples).to(make.dtype) * 1.25,
    }


def _ours(input: Tensor, residual: Tensor, bias: Tensor, gain: Tensor, sample_scale: Tensor) -> Tensor:
    return scaled_residual(input, residual, bias, gain, sample_scale, 0.5, 0.25, residual.dtype)


def _plain(drop: Drop, input: Tensor, residual: Tensor, bias: Tensor, gain: Tensor, sample_scale: Tensor) -> Tensor:
    return residual + drop(input + bias, 0.25, len(bias)) * gain * sample_scale[:, None, None] * 0.5


CASES = [Case("scaled_residual", _inputs, _ours, _plain, [(5, 37, 96), (3, 2, 333), (2, 1, 1)], many_rows=2000)]
