"""The joint, the output layer and the loss in plain torch. It holds all the logits."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.speech.joint.reference import joint
from torchweld._ops.speech.rnnt_loss import reference as transducer


class Options(NamedTuple):
    activation: str
    p: float
    chunk_rows: int
    blank: int
    clamp: float
    fastemit: float


def joint_rnnt_loss(
    encoder: Tensor,
    decoder: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    _cells: Tensor | None,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    seed: Tensor | None,
    options: Options,
) -> Tensor:
    hidden = joint(upcast(encoder), upcast(decoder), frames, counts + 1, None, seed, options.activation, options.p)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
    loss_options = transducer.Options(options.blank, True, options.clamp, options.fastemit)
    return transducer.rnnt_loss(logits, None, labels, frames, counts, encoder.shape[1], loss_options)
