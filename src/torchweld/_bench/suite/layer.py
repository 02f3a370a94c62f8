"""Benchmarks of the transformer layer."""

import torch

from torchweld._bench.benchmark import op_benchmark
from torchweld._transformer.cases import layer_case

BENCHMARKS = [
    op_benchmark(
        f"layer-{length}", f"BERT-large layer, pre-norm, dropout 0.1, {batch} x {length}, fp16",
        layer_case("layer", norm_first=True, attention_dropout=0.1), (batch, length, 1024, 16), {}, torch.float16,
        checked=layer_case("layer", norm_first=True), flops=batch * length * (72 * 1024**2 + 12 * length * 1024),
    )
    for batch, length in [(64, 128), (16, 512)]
]  # fmt: skip
