"""Benchmarks of activations, dropout and MLPs, and their peers."""

from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES
from torchweld._ops.dense.lora.cases import FROZEN_GATED


def _liger_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


BENCHMARKS = [
    op_benchmark(
        "bias-gelu", "bias and GELU, 16384 x 4096", CASES["bias_gelu"], (16384, 4096), {}, bytes=10 * 16384 * 4096
    ),
    op_benchmark("dropout", "dropout, 16384 x 4096", CASES["dropout"], (16384, 4096), {}, bytes=8 * 16384 * 4096),
    op_benchmark(
        "swiglu", "SwiGLU, 8192 x 8192", CASES["swiglu"], (8192, 8192), {"liger": _liger_swiglu}, bytes=16 * 2**26
    ),
    op_benchmark(
        "mlp", "ReLU MLP 480-1024-1024-512-256, batch 65536", CASES["mlp-relu"], (65536, 480, 1024, 1024, 512, 256), {}
    ),
    op_benchmark(
        "lora",
        "SwiGLU and a frozen 8192 x 2048 layer with an adapter of rank 16, 2048 rows",
        FROZEN_GATED,
        (2048, 8192, 2048, 16),
        {},
    ),
]
