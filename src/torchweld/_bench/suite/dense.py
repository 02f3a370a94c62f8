"""Benchmarks of activations, dropout and MLPs, and their peers."""

from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES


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
]
