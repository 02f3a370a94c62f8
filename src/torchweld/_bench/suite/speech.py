"""Benchmarks of the transducer loss and joint, and their peers."""

import dataclasses

import torch
from torch import Tensor

from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.cases import CASES
from torchweld._ops.speech.joint_loss.cases import with_joint
from torchweld._ops.speech.rnnt_loss.cases import full_inputs


def _torchaudio(**tensors: Tensor) -> Tensor:
    from torchaudio.functional import rnnt_loss

    return rnnt_loss(**tensors, reduction="none")


def _torchaudio_of_any_padding(logits: Tensor, targets: Tensor, **lengths: Tensor) -> Tensor:
    frames, labels = (int(length.max()) for length in (lengths["logit_lengths"], lengths["target_lengths"]))
    trimmed = logits[:, :frames, : labels + 1].contiguous()
    return _torchaudio(logits=trimmed, targets=targets[:, :labels].contiguous(), **lengths)


_UNPADDED = dataclasses.replace(CASES["rnnt_loss"], inputs=full_inputs)
BENCHMARKS = [
    op_benchmark(
        "rnnt", "transducer loss, 16 x 300 x 81 x 1024, fp16", _UNPADDED,
        (16, 300, 81, 1024), {"torchaudio": _torchaudio}, torch.float16, compiled=False, bytes=6 * 16 * 300 * 81 * 1024,
    ),
    op_benchmark(
        "rnnt-joint", "transducer joint, ReLU and dropout, ragged 16 x 300 x 81 x 512", CASES["transducer_joint"],
        (16, 300, 81, 512), {},
    ),
    op_benchmark(
        "rnnt-whole", "joint, output layer and loss, ragged 16 x 300 x 81, width 512, 4096 classes, fp16",
        CASES["joint_rnnt_loss"], (16, 300, 81, 512, 4096), {"torchaudio": with_joint(_torchaudio_of_any_padding)},
        torch.float16, compiled=False,
    ),
]  # fmt: skip
