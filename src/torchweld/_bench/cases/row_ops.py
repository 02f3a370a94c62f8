"""The segmented layer norm and the top-k softmax."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker

_SEGMENTS, _KEPT = 4, 8


def _norm_inputs(make: Maker, rows: int, width: int) -> Inputs:
    return {"input": make(rows, width), "weight": make(width, mean=1.0, std=0.1), "bias": make(width, std=0.1)}


def _norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.segment_layer_norm(input, weight, bias, segments=_SEGMENTS)


def _plain_norm(drop: Drop, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    segments = input.unflatten(1, (_SEGMENTS, -1))
    return F.layer_norm(segments, segments.shape[2:]).flatten(1) * weight + bias


def _top_k_softmax(input: Tensor) -> Tensor:
    return functional.top_k_softmax(input, _KEPT)


def _plain_top_k_softmax(drop: Drop, input: Tensor) -> Tensor:
    # `topk` would choose among equal values in no fixed way.
    largest, places = (part[:, :_KEPT] for part in input.sort(descending=True, stable=True))
    return torch.zeros_like(input).scatter(1, places, largest.softmax(1).to(input.dtype))


_NORM = Case("segment_layer_norm", _norm_inputs, _norm, _plain_norm, [(5, 128)], rowwise=True)
_TOP_K = Case(
    "top_k_softmax", lambda make, *shape: {"input": make(*shape)}, _top_k_softmax, _plain_top_k_softmax, [(5, 32)],
    rowwise=True,
)  # fmt: skip
CASES = [_NORM, _TOP_K]
BENCHMARKS = [
    op_benchmark("segment-norm", "16384 x 4096 in 4 segments", _NORM, (16384, 4096), {}, bytes=16384 * 4096 * 10)
]
