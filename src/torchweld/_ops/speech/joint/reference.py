"""The transducer joint in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.precision import upcast
from torchweld._core.random import drop


def joint(
    encoder: Tensor,
    decoder: Tensor,
    frames: Tensor,
    columns: Tensor,
    cells: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
    padding: float = 0.0,
) -> Tensor:
    t, u = (torch.arange(tensor.shape[1], device=encoder.device) for tensor in (encoder, decoder))
    used = ((t[:, None] < frames[:, None, None]) & (u < columns[:, None, None]))[..., None]
    values = ACTIVATIONS[activation]((upcast(encoder)[:, :, None] + upcast(decoder)[:, None]).where(used, 0.0))
    if seed is not None:
        values = drop(values, seed, p, encoder.shape[2])
    values = values.where(used, padding).to(encoder.dtype)
    return values if cells is None else F.pad(values.flatten(0, 2), (0, 0, 0, 1), value=padding)[cells]
