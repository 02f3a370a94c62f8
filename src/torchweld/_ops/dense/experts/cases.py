"""Cases of the experts and of the grouped linear layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.dense.experts import api

_LIMIT, _ALPHA = 1.5, 1.702


def _routed_inputs(make: Maker, tokens: int, width: int, inner: int, count: int, top_k: int) -> Inputs:
    """Some tokens name an expert twice, and some choices name none."""
    return {
        "input": make(tokens, width),
        "gate_up_weight": make(count, 2 * inner, width, std=0.2 * width**-0.5),
        "down_weight": make(count, width, inner, std=inner**-0.5),
        "experts": make.integers(count + 1, tokens, top_k),
        "weights": make(tokens, top_k, mean=0.3, std=0.1),
    }


def _clamped_inputs(make: Maker, tokens: int, width: int, inner: int, count: int, top_k: int) -> Inputs:
    """As GPT-OSS stores them, with the weights' last two dimensions swapped."""
    return _routed_inputs(make, tokens, width, inner, count, top_k) | {
        "gate_up_weight": make(count, width, 2 * inner, std=width**-0.5),
        "down_weight": make(count, inner, width, std=inner**-0.5),
        "gate_up_bias": make(count, 2 * inner, std=0.3),
        "down_bias": make(count, width, std=0.3),
    }


def _mixture(input: Tensor, experts: Tensor, weights: Tensor, mlps: list[Callable[[Tensor], Tensor]]) -> Tensor:
    total = torch.zeros_like(input)
    for expert, mlp in enumerate(mlps):
        token, choice = torch.where(experts == expert)
        out = mlp(input[token])
        total = total.index_add(0, token, (out * weights[token, choice, None]).to(total.dtype))
    return total.to(out.dtype)


def _plain_routed(
    drop: Drop, input: Tensor, gate_up_weight: Tensor, down_weight: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    def expert(gate_up: Tensor, down: Tensor) -> Callable[[Tensor], Tensor]:
        def mlp(rows: Tensor) -> Tensor:
            gate, up = F.linear(rows, gate_up).chunk(2, -1)
            return F.linear(F.silu(gate) * up, down)

        return mlp

    return _mixture(input, experts, weights, list(map(expert, gate_up_weight, down_weight)))


def _clamped(gate_up_weight: Tensor, down_weight: Tensor, **inputs: Any) -> Tensor:
    return api.routed_mlp(
        **inputs, gate_up_weight=gate_up_weight.mT, down_weight=down_weight.mT,
        interleaved=True, alpha=_ALPHA, limit=_LIMIT, up_offset=1.0,
    )  # fmt: skip


def _plain_clamped(drop: Drop, input: Tensor, experts: Tensor, weights: Tensor, **stacks: Tensor) -> Tensor:
    def expert(gate_up: Tensor, gate_up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Callable[[Tensor], Tensor]:
        def mlp(rows: Tensor) -> Tensor:
            both = torch.addmm(gate_up_bias, rows, gate_up)
            gate, up = both[:, ::2].clamp(max=_LIMIT), both[:, 1::2].clamp(-_LIMIT, _LIMIT)
            return torch.addmm(down_bias, gate * torch.sigmoid(_ALPHA * gate) * (up + 1), down)

        return mlp

    parts = (stacks[name] for name in ("gate_up_weight", "gate_up_bias", "down_weight", "down_bias"))
    return _mixture(input, experts, weights, list(map(expert, *parts)))


def _grouped_inputs(make: Maker, rows: int, width: int, out: int, count: int) -> Inputs:
    return {
        "input": make(rows, width),
        "weight": make(count, out, width, std=width**-0.5),
        "offsets": make.integers(rows + 1, count).sort().values,
        "bias": make(count, out),
    }


def _plain_grouped(drop: Drop, input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor) -> Tensor:
    *groups, rest = input.tensor_split(offsets.tolist())
    return F.pad(torch.cat(list(map(F.linear, groups, weight, bias))), (0, 0, 0, len(rest)))


_HUGE = 40, 4096, 136, 3, 1
# Widths of 136 get the largest tiles.
CASES = [
    Case(
        "routed_mlp",
        _routed_inputs,
        api.routed_mlp,
        _plain_routed,
        [(23, 35, 19, 3, 2), (290, 136, 136, 3, 2)],
        huge=_HUGE,
    ),
    Case(
        "routed_mlp-clamped",
        _clamped_inputs,
        _clamped,
        _plain_clamped,
        [(23, 32, 16, 3, 2), (23, 136, 136, 3, 2)],
        huge=_HUGE,
    ),
    Case(
        "grouped_linear",
        _grouped_inputs,
        api.grouped_linear,
        _plain_grouped,
        [(23, 35, 19, 3), (400, 136, 264, 3)],
    ),
]
