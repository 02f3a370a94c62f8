"""The benchmark of the LSTM layer against cuDNN's."""

import functools

import torch
from torch import Tensor

from torchweld import CapturedStep, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker

_LAYER = CASES["lstm"]


def _outputs(layer: torch.nn.Module, input: Tensor, **_params: Tensor) -> Tensor:
    return layer(input)[0]


def _contenders(device: torch.device) -> dict[str, Run]:
    runs, make = {}, Maker(device, torch.float16)
    for name, kind in ((OURS, nn.LSTM), ("cudnn", torch.nn.LSTM)):
        for suffix in ("", "-no-graph"):
            layer = kind(512, 512, device=device, dtype=torch.float16)
            inputs = {"input": make(256, 64, 512), **dict(layer.named_parameters())}
            run = forward_and_backward(functools.partial(_outputs, layer), inputs)
            runs[name + suffix] = run if suffix else CapturedStep(run, warmup=1)
    return runs


BENCHMARKS = [
    Benchmark(
        "lstm",
        "256 steps, batch 64, width 512, fp16, in a CUDA graph unless named otherwise",
        lambda device: check_case(_LAYER, _LAYER.inputs(Maker(device, torch.float16), 64, 32, 512, 512)),
        _contenders,
        clock="wall",
    )
]
