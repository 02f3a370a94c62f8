"""Benchmarks of the norms, and their peers."""

from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES
from torchweld._ops.norm.layer_norm.cases import EPS


def _liger_layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from liger_kernel.ops import LigerLayerNormFunction

    return LigerLayerNormFunction.apply(input, weight, bias, EPS)


def _liger_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    from liger_kernel.ops import LigerRMSNormFunction

    return LigerRMSNormFunction.apply(input, weight, EPS)


def _apex_layer_norm(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_layer_norm_affine

    return fused_layer_norm_affine(input, weight, bias, weight.shape, EPS)


def _apex_rms_norm(input: Tensor, weight: Tensor) -> Tensor:
    from apex.normalization.fused_layer_norm import fused_rms_norm_affine

    return fused_rms_norm_affine(input, weight, weight.shape, EPS)


_LAYER_NORM_PEERS = {"liger": _liger_layer_norm, "apex": _apex_layer_norm}
BENCHMARKS = [
    *(
        op_benchmark(
            f"layernorm-{width // 1024}k", f"LayerNorm, {rows} x {width}", CASES["layer_norm"], (rows, width),
            _LAYER_NORM_PEERS, bytes=10 * rows * width,
        )
        for rows, width in [(65536, 1024), (16384, 4096), (8192, 12288)]
    ),
    op_benchmark(
        "rmsnorm", "RMSNorm, 16384 x 4096", CASES["rms_norm"], (16384, 4096),
        {"liger": _liger_rms_norm, "apex": _apex_rms_norm}, bytes=10 * 16384 * 4096,
    ),
    op_benchmark(
        "layernorm-host", "LayerNorm, 512 x 1024, forward only", CASES["layer_norm"], (512, 1024),
        _LAYER_NORM_PEERS, backward=False, clock="wall",
    ),
    op_benchmark(
        "add-layernorm", "bias, dropout, residual and LayerNorm, 65536 x 1024", CASES["add_layer_norm"],
        (65536, 1024), {}, bytes=16 * 65536 * 1024,
    ),
    op_benchmark(
        "bn-add-relu", "batch norm, residual and ReLU, 256 x 256 x 56 x 56, channels-last",
        CASES["batch_norm-add-relu"], (256, 256, 56, 56), {}, bytes=20 * 256 * 256 * 56 * 56,
    ),
    op_benchmark(
        "groupnorm-silu", "group norm and SiLU, 32 x 320 x 64 x 64, channels-last, 32 groups",
        CASES["group_norm-silu"], (32, 32, 320, 64, 64), {}, bytes=16 * 32 * 320 * 64 * 64,
    ),
    op_benchmark(
        "segment-norm", "16384 x 4096 in 4 segments", CASES["segment_layer_norm"], (16384, 4096), {},
        bytes=16384 * 4096 * 10,
    ),
]  # fmt: skip
