"""Gated activations, linear layers and MLPs."""

import itertools

import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker

_GATED_SHAPES = [(9, 256), (5, 333)]
_MLP_SHAPES = [(21, 32, 64, 16), (5, 13, 7, 9, 3)]


def _mlp_inputs(make: Maker, rows: int, *sizes: int) -> Inputs:
    inputs = {"input": make(rows, sizes[0])}
    for index, (before, after) in enumerate(itertools.pairwise(sizes)):
        inputs |= {f"weight{index}": make(after, before, std=before**-0.5), f"bias{index}": make(after, std=0.3)}
    return inputs


def _mlp(activation: str, activate_last: bool, recompute: bool = False) -> Case:
    def ours(input: Tensor, **params: Tensor) -> Tensor:
        weights, biases = (
            [params[f"{kind}{index}"] for index in range(len(params) // 2)] for kind in ("weight", "bias")
        )
        return functional.mlp(input, weights, biases, activation, activate_last=activate_last, recompute=recompute)

    def plain(drop: Drop, input: Tensor, **params: Tensor) -> Tensor:
        for index in range(len(params) // 2):
            input = F.linear(input, params[f"weight{index}"], params[f"bias{index}"])
            if activate_last or index < len(params) // 2 - 1:
                input = getattr(F, activation)(input)
        return input

    return Case(f"mlp-{activation}", _mlp_inputs, ours, plain, _MLP_SHAPES)


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _plain_geglu(drop: Drop, gate: Tensor) -> Tensor:
    first, second = gate.chunk(2, -1)
    return F.gelu(first, approximate="tanh") * second


_SWIGLU = Case(
    "swiglu",
    lambda make, *shape: {"gate": make(*shape, std=2.0), "up": make(*shape)},
    functional.swiglu,
    lambda drop, gate, up: F.silu(gate) * up,
    _GATED_SHAPES,
    rowwise=True,
)
_RELU_MLP = _mlp("relu", activate_last=True)
CASES = [
    _SWIGLU,
    Case(
        "geglu-packed",
        lambda make, rows, width: {"gate": make(rows, 2 * width)},
        lambda gate: functional.geglu(gate, approximate="tanh"),
        _plain_geglu,
        _GATED_SHAPES,
    ),
    _RELU_MLP,
    _mlp("sigmoid", activate_last=True),
    _mlp("gelu", activate_last=False, recompute=True),
]
BENCHMARKS = [
    op_benchmark("swiglu", "SwiGLU, 8192 x 8192", _SWIGLU, (8192, 8192), {"liger": _liger_swiglu}, bytes=16 * 2**26),
    op_benchmark(
        "mlp", "ReLU MLP 480-1024-1024-512-256, batch 65536", _RELU_MLP, (65536, 480, 1024, 1024, 512, 256), {}
    ),
]
