"""Cases of the joint, output layer and transducer loss in one."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import loss_dtype
from torchweld._ops.speech.joint_loss import api
from torchweld._ops.speech.rnnt_loss.cases import plain_loss


def _whole_inputs(make: Maker, batch: int, frames: int, columns: int, width: int, classes: int) -> Inputs:
    return {
        "encoder": make(batch, frames, width),
        "decoder": make(batch, columns, width),
        "linear_weight": make(classes, width, std=width**-0.5),
        "linear_bias": make(classes, std=0.1),
        "targets": make.integers(classes - 1, batch, columns - 1).int(),
        "logit_lengths": (frames - make.integers(frames // 2, batch)).int(),
        "target_lengths": (columns - 1 - make.integers(columns // 2 + 1, batch)).int(),
    }


def with_joint(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(encoder: Tensor, decoder: Tensor, linear_weight: Tensor, linear_bias: Tensor, **rest: Tensor) -> Tensor:
        logits = F.linear(F.relu(encoder[:, :, None] + decoder[:, None]), linear_weight, linear_bias)
        return loss(logits=logits, **rest).to(loss_dtype(encoder))

    return run


def _plain_whole(drop: Drop, **inputs: Tensor) -> Tensor:
    return with_joint(functools.partial(plain_loss, drop))(**inputs)


CASES = [
    Case(
        "joint_rnnt_loss",
        _whole_inputs,
        functools.partial(api.joint_rnnt_loss, reduction="none"),
        _plain_whole,
        [(2, 3, 2, 16, 8), (3, 5, 4, 37, 29)],
        huge=(40, 8, 2, 4096, 16),
    )
]
