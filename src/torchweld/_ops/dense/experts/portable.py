"""The experts for tracers, TorchScript and exporters: a loop over the experts, each on the rows that chose it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import activate, halves, like


def gate(
    projected: Tensor, activation: str, interleaved: bool, alpha: float, limit: float | None, up_offset: float
) -> Tensor:
    first, second = (projected[..., ::2], projected[..., 1::2]) if interleaved else halves(projected)
    if limit is not None:
        first, second = first.clamp(max=limit), second.clamp(-limit, limit)
    activated = activate(first, activation) if alpha == 1 else activate(alpha * first, activation) / alpha
    return activated * (second if up_offset == 0 else second + up_offset)


def _project(rows: Tensor, weight: Tensor, bias: Tensor | None, group: int) -> Tensor:
    return F.linear(rows, weight, None if bias is None else like(bias[group], weight))


def routed_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    experts: Tensor,
    weights: Tensor,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
) -> Tensor:
    rows = input.unsqueeze(0).flatten(0, -2)
    ids, scales = experts.unsqueeze(0).flatten(0, -2), weights.unsqueeze(0).flatten(0, -2)
    total = torch.zeros_like(rows)
    down_weights = down_weight.unbind(0)
    for expert, weight in enumerate(gate_up_weight.unbind(0)):
        chosen = ids == expert
        tokens = chosen.any(-1).nonzero().squeeze(1)
        scale = scales.masked_fill(~chosen, 0.0).sum(-1, keepdim=True).index_select(0, tokens)
        projected = _project(rows.index_select(0, tokens), weight, gate_up_bias, expert)
        hidden = gate(projected, activation, interleaved, alpha, limit, up_offset)
        part = _project(hidden, down_weights[expert], down_bias, expert) * scale
        total = total.index_put((tokens,), total.index_select(0, tokens) + like(part, total))
    return total.view_as(input)


def grouped_linear(input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    groups = (torch.arange(input.size(0), device=input.device).unsqueeze(1) >= offsets).long().sum(1)
    parts = [
        _project(input.index_select(0, (groups == group).nonzero().squeeze(1)), matrix, bias, group)
        for group, matrix in enumerate(weight.unbind(0))
    ]
    out = torch.cat(parts)
    return torch.cat([out, out.new_zeros([input.size(0) - out.size(0), out.size(1)])])
