"""The LSTM for tracers, TorchScript and exporters."""

import torch
from torch import Tensor

from torchweld._core.portable import recordable
from torchweld._ops.blocksparse.lstm import reference


def lstm_gates(
    gates: Tensor, cell: Tensor, bias: Tensor | None = None, forget_bias: float = 0.0
) -> tuple[Tensor, Tensor]:
    return reference.gates(gates, cell, bias, forget_bias)


def _with_forget_bias(weights: list[Tensor], has_bias: bool, forget_bias: float) -> list[Tensor]:
    """Each direction's two weights and two biases."""
    full: list[Tensor] = []
    for first in range(0, len(weights), 4 if has_bias else 2):
        zeros = torch.zeros_like(weights[first][:, 0])
        bias, other = (weights[first + 2], weights[first + 3]) if has_bias else (zeros, zeros)
        # A tensor of shifts would be a constant, which the older ONNX exporter leaves on the CPU.
        gates = bias.reshape(4, -1)
        shifted = torch.cat([gates[0], gates[1] + forget_bias, gates[2], gates[3]])
        full.extend([weights[first], weights[first + 1], shifted, other])
    return full


@recordable
def lstm(
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None,
    weights: list[Tensor],
    has_bias: bool,
    forget_bias: float,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Torch's own op, on dense weights in its order."""
    batched, axis = bool(input.dim() == 3), 0 if batch_first else 1
    input = input if batched else input.unsqueeze(axis)
    if hx is None:
        zeros = input.new_zeros([layers * (2 if bidirectional else 1), input.size(axis), weights[1].size(1)])
        states = [zeros, zeros]
    else:
        states = [hx[0], hx[1]] if batched else [hx[0].unsqueeze(1), hx[1].unsqueeze(1)]
    if forget_bias != 0:
        weights, has_bias = _with_forget_bias(weights, has_bias, forget_bias), True
    out, hidden, cell = torch.lstm(
        input, states, weights, has_bias, layers, dropout, training, bidirectional, batch_first
    )
    if batched:
        return out, (hidden, cell)
    return out.squeeze(axis), (hidden.squeeze(1), cell.squeeze(1))
