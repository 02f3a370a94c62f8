"""Cross entropy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker

# Short rows in one tile, long rows that start off a 16-byte boundary, and rows of several blocks.
_SHAPES = [(37, 10), (6, 1027), (3, 20001)]


def _inputs(make: Maker, rows: int, classes: int) -> Inputs:
    return {"input": make(rows, classes, std=2.0), "target": make.integers(classes, rows)}


def _weighted_inputs(make: Maker, rows: int, classes: int) -> Inputs:
    inputs = _inputs(make, rows, classes)
    inputs["target"][1::3] = -100
    return {**inputs, "weight": make(classes, mean=1.0, std=0.2).detach()}


def _spatial_inputs(make: Maker, batch: int, classes: int, height: int, width: int) -> Inputs:
    return {"input": make(batch, classes, height, width), "target": make.integers(classes, batch, height, width)}


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _mean(input: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(input, target, out_dtype=_wide(input[:0]).dtype)


def _plain_mean(drop: Drop, input: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(_wide(input), target)


def _smoothed(input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return functional.cross_entropy(input, target, weight, reduction="none", label_smoothing=0.1)


def _plain_smoothed(drop: Drop, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.cross_entropy(input, target, weight, reduction="none", label_smoothing=0.1)


def _capped(input: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(input, target, reduction="none", softcap=5.0, z_loss=0.01)


def _plain_capped(drop: Drop, input: Tensor, target: Tensor) -> Tensor:
    logits = 5.0 * torch.tanh(input / 5.0)
    return F.cross_entropy(logits, target, reduction="none") + 0.01 * logits.logsumexp(1).square()


def _liger(input: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(input, target)


def _linear_inputs(make: Maker, rows: int, width: int, classes: int) -> Inputs:
    matrix = make(classes, width, std=width**-0.5)
    return {"input": make(rows, width), "linear_weight": matrix, "target": make.integers(classes, rows)}


def _biased_linear_inputs(make: Maker, rows: int, width: int, classes: int) -> Inputs:
    inputs = _linear_inputs(make, rows, width, classes)
    inputs["target"][1::3] = -100
    return {**inputs, "linear_bias": make(classes), "weight": make(classes, mean=1.0, std=0.2).detach()}


def _linear_mean(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return functional.linear_cross_entropy(input, linear_weight, target, out_dtype=_wide(input[:0]).dtype)


def _plain_linear_mean(drop: Drop, input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    return _plain_mean(drop, F.linear(input, linear_weight), target)


def _linear_smoothed(input: Tensor, linear_weight: Tensor, target: Tensor, **tensors: Any) -> Tensor:
    return functional.linear_cross_entropy(
        input, linear_weight, target, reduction="none", label_smoothing=0.1, **tensors
    )


def _plain_linear_smoothed(
    drop: Drop, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor, weight: Tensor
) -> Tensor:
    return _plain_smoothed(drop, F.linear(input, linear_weight, linear_bias), target, weight)


def _liger_linear(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(input, linear_weight, target)


_LINEAR_SHAPES = [(19, 32, 40), (6, 13, 1027)]
_LINEAR_MEAN = Case(
    "linear_cross_entropy", _linear_inputs, _linear_mean, _plain_linear_mean, [*_LINEAR_SHAPES, (5, 16, 33003)]
)
_MEAN = Case("cross_entropy", _inputs, _mean, _plain_mean, _SHAPES)
CASES = [
    _MEAN,
    Case("cross_entropy-weighted", _weighted_inputs, _smoothed, _plain_smoothed, _SHAPES, rowwise=True),
    Case("cross_entropy-capped", _inputs, _capped, _plain_capped, _SHAPES),
    Case("cross_entropy-spatial", _spatial_inputs, _smoothed, _plain_smoothed, [(3, 21, 5, 7)], rowwise=True),
    _LINEAR_MEAN,
    Case(
        "linear_cross_entropy-unreduced",
        _biased_linear_inputs,
        _linear_smoothed,
        _plain_linear_smoothed,
        _LINEAR_SHAPES,
    ),
]
BENCHMARKS = [
    op_benchmark(
        f"xent-{classes // 1000}k", f"cross entropy, {rows} x {classes}", _MEAN, (rows, classes),
        {"liger": _liger}, bytes=6 * rows * classes,
    )
    for rows, classes in [(16384, 30522), (8192, 128256)]
]  # fmt: skip
BENCHMARKS.append(
    op_benchmark(
        "linear-xent", "output layer and cross entropy, 16384 x 4096 x 128256", _LINEAR_MEAN, (16384, 4096, 128256),
        {"liger": _liger_linear}, flops=6 * 16384 * 4096 * 128256, clock="wall",
    )
)  # fmt: skip
