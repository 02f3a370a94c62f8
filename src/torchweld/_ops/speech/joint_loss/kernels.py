"""Runs the joint's and the loss's kernels on a run of rows at a time, with cuBLAS between them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.products import add_product_, product_into
from torchweld._ops.speech.joint.kernels import joint_forward, packed_starts, sum_into_states
from torchweld._ops.speech.rnnt_loss.kernels import rnnt_backward, score_cells, walk_lattices


class _Chunks:
    """The leading arguments of both operators, and the runs of rows that they make."""

    def __init__(self, shared: Sequence[Any]) -> None:
        encoder, decoder, weight, bias, cells, labels, frames, counts, seed, activation, p, self.step = shared
        self.joint_tensors = encoder.contiguous(), decoder.contiguous(), frames, counts + 1, seed
        self.joint_options, self.transcripts = (activation, p), (labels, frames, counts)
        padded_rows = encoder.shape[0] * encoder.shape[1] * decoder.shape[1]
        self.cells = torch.arange(padded_rows, device=encoder.device) if cells is None else cells
        self.packed, self.classes = cells is not None, len(weight)
        # cuBLAS is far slower unless the classes are a multiple of 8, so impossible ones are added.
        extra = -len(weight) % 8
        self.weight, self.bias = F.pad(weight.to(encoder.dtype), (0, 0, 0, extra)), bias
        if bias is not None or extra:
            real = encoder.new_zeros(len(weight)) if bias is None else bias.to(encoder.dtype)
            self.bias = F.pad(real, (0, extra), value=-torch.inf)

    def __iter__(self) -> Iterator[tuple[int, tuple[Tensor, ...], Tensor, Tensor]]:
        """Each run's first row, the tables of its loss, its joint and its logits. The last two are reused."""
        rows = min(self.step, len(self.cells))
        buffers = [self.weight.new_empty(rows, size) for size in reversed(self.weight.shape)]
        *states, seed = self.joint_tensors
        for first in range(0, len(self.cells), self.step):
            cells = self.cells[first : first + self.step]
            hidden, logits = (buffer[: len(cells)] for buffer in buffers)
            arguments: list[Any] = [*states, cells, seed, *self.joint_options]
            joint_forward(hidden, *arguments)
            product_into(logits, hidden, self.weight.t(), self.bias)
            yield first, (cells, *self.transcripts), hidden, logits


def joint_rnnt_forward(outputs: tuple[Tensor, Tensor, Tensor], *arguments: Any) -> None:
    *shared, blank = arguments
    chunks = _Chunks(shared)
    for _, tables, _, logits in chunks:
        score_cells(outputs[1], logits, tables, blank, normalize=True)
    walk_lattices(*outputs, *chunks.transcripts[1:])


def joint_rnnt_backward(grads: tuple[Tensor | None, ...], *arguments: Any) -> None:
    *shared, blank, clamp, fastemit, scores, paths, grad_losses, _wants_states, _wants_weight, _wants_bias = arguments
    chunks = _Chunks(shared)
    sums = [None if grad is None else torch.zeros_like(grad, dtype=torch.float32) for grad in grads]
    starts = packed_starts(*chunks.joint_tensors[2:4]) if chunks.packed else None
    for first, tables, hidden, logits in chunks:
        rnnt_backward(logits, grad_losses, scores, paths, logits, *tables, blank, True, clamp, fastemit)
        if sums[2] is not None:
            add_product_(sums[2], logits[:, : chunks.classes].t(), hidden)
        if sums[3] is not None:
            sums[3] += column_sums(logits, torch.float32)[: chunks.classes]
        if sums[0] is not None:
            product_into(hidden, logits, chunks.weight)
            sum_into_states(sums[:2], hidden, chunks.joint_tensors, chunks.joint_options, starts, first)
    for grad, total in zip(grads, sums, strict=True):
        if grad is not None and total is not None:
            grad.copy_(total)
