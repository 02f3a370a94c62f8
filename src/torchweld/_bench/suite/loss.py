"""Benchmarks of the losses, and their peers."""

from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES


def _liger(input: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(input, target)


def _liger_linear(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(input, linear_weight, target)


BENCHMARKS = [
    *(
        op_benchmark(
            f"xent-{classes // 1000}k", f"cross entropy, {rows} x {classes}", CASES["cross_entropy"], (rows, classes),
            {"liger": _liger}, bytes=6 * rows * classes,
        )
        for rows, classes in [(16384, 30522), (8192, 128256)]
    ),
    op_benchmark(
        "linear-xent", "output layer and cross entropy, 16384 x 4096 x 128256", CASES["linear_cross_entropy"],
        (16384, 4096, 128256), {"liger": _liger_linear}, flops=6 * 16384 * 4096 * 128256, clock="wall",
    ),
    op_benchmark(
        "focal", "summed focal loss, 1920000 x 80", CASES["sigmoid_focal_loss"], (1_920_000, 80), {},
        bytes=6 * 1_920_000 * 80,
    ),
]  # fmt: skip
