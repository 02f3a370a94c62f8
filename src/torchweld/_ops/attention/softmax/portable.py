"""Masked softmax for tracers, TorchScript and exporters."""

import torch
from torch import Tensor

from torchweld._core.portable import dropped, like
from torchweld._core.precision import upcast
from torchweld._ops.attention.softmax.reference import probabilities


def future(queries: int, keys: int, device: torch.device) -> Tensor:
    """The causal mask: True where a key comes after a query."""
    return torch.arange(keys, device=device) > torch.arange(queries, device=device).unsqueeze(1)


def masked_softmax(
    input: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    is_causal: bool = False,
    dropout_p: float = 0.0,
    training: bool = True,
) -> Tensor:
    scores = upcast(input) * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(future(input.size(-2), input.size(-1), input.device), -torch.inf)
    return like(dropped(probabilities(scores), dropout_p, training), input)
