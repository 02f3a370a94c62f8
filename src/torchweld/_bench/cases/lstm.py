"""The LSTM's gates and layer."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import CapturedStep, functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._bench.cases.layer import parameter_inputs


def _gate_inputs(make: Maker, batch: int, width: int) -> Inputs:
    return {"gates": make(batch, 4 * width), "cell": make(batch, width)}


def _plain_gates(drop: Drop, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    admit, keep, news, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _inputs(make: Maker, batch: int, steps: int, inputs: int, width: int) -> Inputs:
    layer = nn.LSTM(inputs, width, device="meta")
    return {"input": make(steps, batch, inputs), "layer": layer, **parameter_inputs(make, layer)}


def _ours(input: Tensor, layer: nn.LSTM, **params: Tensor) -> tuple[Tensor, Tensor]:
    out, (_, cell) = torch.func.functional_call(layer, params, (input,))
    return out, cell[0]


def _plain(drop: Drop, input: Tensor, layer: nn.LSTM, **params: Tensor) -> tuple[Tensor, Tensor]:
    projected = F.linear(input, params["weight_ih_l0"], params["bias_ih_l0"])
    cell = projected.new_zeros(input.shape[1], layer.hidden_size)
    hiddens = [cell]
    for step in projected:
        recurrent = F.linear(hiddens[-1], params["weight_hh_l0"], params["bias_hh_l0"])
        hidden, cell = _plain_gates(drop, step + recurrent, cell)
        hiddens.append(hidden)
    return torch.stack(hiddens[1:]), cell


# Batch, steps, inputs and width.
_LAYER = Case("lstm", _inputs, _ours, _plain, [(9, 2, 8, 16)])
CASES = [_LAYER, Case("lstm_gates", _gate_inputs, functional.lstm_gates, _plain_gates, [(5, 32)], rowwise=True)]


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
        lambda device: check_case(_LAYER, _inputs(Maker(device, torch.float16), 64, 32, 512, 512)),
        _contenders,
        clock="wall",
    )
]
