"""Keeping each row's largest values, in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.attention.softmax.reference import probabilities


def keep_largest(input: Tensor, mode: str, k: int, factor: float) -> Tensor:
    x = upcast(input)
    if mode == "deviation":
        centered = x - x.detach().mean(-1, keepdim=True)
        return (centered - factor * centered.detach().square().mean(-1, keepdim=True).sqrt()).relu().to(input.dtype)
    ordered, order = x.detach().sort(dim=-1, descending=True, stable=True)
    kept = torch.zeros_like(x).scatter(-1, order[..., :k], 1.0) > 0
    if mode == "softmax":
        return probabilities((x * factor).where(kept, -torch.inf)).to(input.dtype)
    if mode == "rebased":
        x = x - ordered[..., k - 1 : k].clamp(min=0)
    return x.where(kept, 0.0).relu().to(input.dtype)
