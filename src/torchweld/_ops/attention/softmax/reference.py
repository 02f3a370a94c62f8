"""Masked softmax in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._core.random import drop


def probabilities(scores: Tensor) -> Tensor:
    """Softmax over the last axis, with zeros for a row that is all -inf."""
    hidden = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(hidden, 0.0).softmax(-1).masked_fill(hidden, 0.0)


def masked_softmax(
    input: Tensor, mask: Tensor | None, seed: Tensor | None, scale: float, is_causal: bool, p: float
) -> Tensor:
    scores = upcast(input) * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        future = torch.ones(input.shape[-2:], dtype=torch.bool, device=input.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    out = probabilities(scores)
    return (out if seed is None else drop(out, seed, p, input.shape[-1])).to(input.dtype)
