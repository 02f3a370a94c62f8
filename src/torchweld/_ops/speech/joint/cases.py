"""Cases of the transducer joint."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.speech.joint import api


def _joint_inputs(make: Maker, batch: int, frames: int, columns: int, width: int) -> Inputs:
    lengths = {"frames": make.integers(frames, batch) + 1, "columns": make.integers(columns, batch) + 1}
    return {"encoder": make(batch, frames, width), "decoder": make(batch, columns, width), **lengths}


def _joint(encoder: Tensor, decoder: Tensor, frames: Tensor, columns: Tensor) -> Tensor:
    return api.transducer_joint(encoder, decoder, frames, columns, activation="relu", dropout_p=0.2)


def _plain_joint(drop: Drop, encoder: Tensor, decoder: Tensor, frames: Tensor, columns: Tensor) -> Tensor:
    t, u = (torch.arange(states.shape[1], device=states.device) for states in (encoder, decoder))
    used = (t[:, None] < frames[:, None, None]) & (u < columns[:, None, None])
    return drop(F.relu(encoder[:, :, None] + decoder[:, None]), 0.2, encoder.shape[2]) * used[..., None]


CASES = [Case("transducer_joint", _joint_inputs, _joint, _plain_joint, [(2, 3, 2, 16), (2, 5, 3, 131)])]
