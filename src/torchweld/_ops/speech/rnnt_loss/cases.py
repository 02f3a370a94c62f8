"""Cases of the transducer loss."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.speech.rnnt_loss import api


def full_inputs(make: Maker, batch: int, frames: int, width: int, classes: int) -> Inputs:
    return {
        "logits": make(batch, frames, width, classes, std=2.0),
        "targets": make.integers(classes - 1, batch, width - 1).int(),
        "logit_lengths": torch.full((batch,), frames, dtype=torch.int32, device=make.device),
        "target_lengths": torch.full((batch,), width - 1, dtype=torch.int32, device=make.device),
    }


def _ragged_inputs(make: Maker, batch: int, frames: int, width: int, classes: int) -> Inputs:
    lengths = {"logit_lengths": make.integers(frames, batch) + 1, "target_lengths": make.integers(width, batch)}
    return full_inputs(make, batch, frames, width, classes) | lengths


def plain_loss(drop: Drop, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Frame by frame. Within a frame, the sum over where a path entered it is a cumulative one."""
    scores = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    labels = scores[:, :, :-1].gather(3, targets.long()[:, None, :, None].expand(-1, logits.shape[1], -1, 1))[..., 0]
    climbs, blanks = F.pad(labels.cumsum(2), (1, 0)).unbind(1), scores[..., -1].unbind(1)
    leaving = [climbs[0] + blanks[0]]
    for climb, blank in zip(climbs[1:], blanks[1:], strict=True):
        leaving.append(climb + (leaving[-1] - climb).logcumsumexp(1) + blank)
    sample = torch.arange(len(logits), device=logits.device)
    return -torch.stack(leaving, 1)[sample, logit_lengths - 1, target_lengths].to(logits.dtype)


_ours = functools.partial(api.rnnt_loss, reduction="none")
# Batch, frames, labels + 1 and classes.
CASES = [Case("rnnt_loss", _ragged_inputs, _ours, plain_loss, [(2, 4, 3, 16), (3, 6, 5, 1031)])]
