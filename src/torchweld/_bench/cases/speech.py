"""The transducer loss and joint."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._core.precision import loss_dtype


def _full_inputs(make: Maker, batch: int, frames: int, width: int, classes: int) -> Inputs:
    return {
        "logits": make(batch, frames, width, classes, std=2.0),
        "targets": make.integers(classes - 1, batch, width - 1).int(),
        "logit_lengths": torch.full((batch,), frames, dtype=torch.int32, device=make.device),
        "target_lengths": torch.full((batch,), width - 1, dtype=torch.int32, device=make.device),
    }


def _ragged_inputs(make: Maker, batch: int, frames: int, width: int, classes: int) -> Inputs:
    lengths = {"logit_lengths": make.integers(frames, batch) + 1, "target_lengths": make.integers(width, batch)}
    return _full_inputs(make, batch, frames, width, classes) | lengths


_ours = functools.partial(functional.rnnt_loss, reduction="none")


def _plain(drop: Drop, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor) -> Tensor:
    """Frame by frame. Within a frame, the sum over where a path entered it is a cumulative one."""
    scores = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    labels = scores[:, :, :-1].gather(3, targets.long()[:, None, :, None].expand(-1, logits.shape[1], -1, 1))[..., 0]
    climbs, blanks = F.pad(labels.cumsum(2), (1, 0)).unbind(1), scores[..., -1].unbind(1)
    leaving = [climbs[0] + blanks[0]]
    for climb, blank in zip(climbs[1:], blanks[1:], strict=True):
        leaving.append(climb + (leaving[-1] - climb).logcumsumexp(1) + blank)
    sample = torch.arange(len(logits), device=logits.device)
    return -torch.stack(leaving, 1)[sample, logit_lengths - 1, target_lengths].to(logits.dtype)


def _torchaudio(**tensors: Tensor) -> Tensor:
    from torchaudio.functional import rnnt_loss

    return rnnt_loss(**tensors, reduction="none")


def _joint_inputs(make: Maker, batch: int, frames: int, columns: int, width: int) -> Inputs:
    lengths = {"frames": make.integers(frames, batch) + 1, "columns": make.integers(columns, batch) + 1}
    return {"encoder": make(batch, frames, width), "decoder": make(batch, columns, width), **lengths}


def _joint(encoder: Tensor, decoder: Tensor, frames: Tensor, columns: Tensor) -> Tensor:
    return functional.transducer_joint(encoder, decoder, frames, columns, activation="relu", dropout_p=0.2)


def _plain_joint(drop: Drop, encoder: Tensor, decoder: Tensor, frames: Tensor, columns: Tensor) -> Tensor:
    t, u = (torch.arange(states.shape[1], device=states.device) for states in (encoder, decoder))
    used = (t[:, None] < frames[:, None, None]) & (u < columns[:, None, None])
    return drop(F.relu(encoder[:, :, None] + decoder[:, None]), 0.2, encoder.shape[2]) * used[..., None]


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


def _with_joint(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(encoder: Tensor, decoder: Tensor, linear_weight: Tensor, linear_bias: Tensor, **rest: Tensor) -> Tensor:
        logits = F.linear(F.relu(encoder[:, :, None] + decoder[:, None]), linear_weight, linear_bias)
        return loss(logits=logits, **rest).to(loss_dtype(encoder))

    return run


def _plain_whole(drop: Drop, **inputs: Tensor) -> Tensor:
    return _with_joint(functools.partial(_plain, drop))(**inputs)


def _torchaudio_of_any_padding(logits: Tensor, targets: Tensor, **lengths: Tensor) -> Tensor:
    frames, labels = (int(length.max()) for length in (lengths["logit_lengths"], lengths["target_lengths"]))
    trimmed = logits[:, :frames, : labels + 1].contiguous()
    return _torchaudio(logits=trimmed, targets=targets[:, :labels].contiguous(), **lengths)


_WHOLE = Case(
    "joint_rnnt_loss", _whole_inputs, functools.partial(functional.joint_rnnt_loss, reduction="none"), _plain_whole,
    [(2, 3, 2, 16, 8), (3, 5, 4, 37, 29)],
)  # fmt: skip
_JOINT = Case("transducer_joint", _joint_inputs, _joint, _plain_joint, [(2, 3, 2, 16), (2, 5, 3, 131)])
# Batch, frames, labels + 1 and classes.
CASES = [
    Case("rnnt_loss", _ragged_inputs, _ours, _plain, [(2, 4, 3, 16), (3, 6, 5, 1031)], rowwise=True),
    _JOINT,
    _WHOLE,
]
BENCHMARKS = [
    op_benchmark(
        "rnnt", "transducer loss, 16 x 300 x 81 x 1024, fp16", Case("rnnt", _full_inputs, _ours, _plain, []),
        (16, 300, 81, 1024), {"torchaudio": _torchaudio}, torch.float16, compiled=False, bytes=6 * 16 * 300 * 81 * 1024,
    ),
    op_benchmark(
        "rnnt-joint", "transducer joint, ReLU and dropout, ragged 16 x 300 x 81 x 512", _JOINT, (16, 300, 81, 512), {}
    ),
    op_benchmark(
        "rnnt-whole", "joint, output layer and loss, ragged 16 x 300 x 81, width 512, 4096 classes, fp16",
        _WHOLE, (16, 300, 81, 512, 4096), {"torchaudio": _with_joint(_torchaudio_of_any_padding)}, torch.float16,
        compiled=False,
    ),
]  # fmt: skip
