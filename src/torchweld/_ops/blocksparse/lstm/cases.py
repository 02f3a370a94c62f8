"""Cases of the LSTM's gates and layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.lstm import api


def _gate_inputs(make: Maker, batch: int, width: int) -> Inputs:
    return {"gates": make(batch, 4 * width), "cell": make(batch, width)}


def _plain_gates(drop: Drop, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _inputs(make: Maker, batch: int, steps: int, inputs: int, width: int) -> Inputs:
    layer = api.LSTM(inputs, width, device="meta")
    return {"input": make(steps, batch, inputs), "layer": layer, **make.parameters(layer)}


def _ours(input: Tensor, layer: api.LSTM, **params: Tensor) -> tuple[Tensor, Tensor]:
    out, (_, cell) = torch.func.functional_call(layer, params, (input,))
    return out, cell[0]


def _plain(drop: Drop, input: Tensor, layer: api.LSTM, **params: Tensor) -> tuple[Tensor, Tensor]:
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
CASES = [_LAYER, Case("lstm_gates", _gate_inputs, api.lstm_gates, _plain_gates, [(5, 32)])]
