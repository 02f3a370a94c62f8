"""The transducer loss's kernels: one read of the logits, a walk over the small lattices, and one pass for the gradient.

Path sums are float64. They reach thousands, and a gradient is the exponential of a difference between them.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import LOG2_E, load
from torchweld._core.launch import Kernel, cdiv, next_power_of_2
from torchweld._core.softmax_kernels import (
    add_logits,
)
from torchweld._core.tiling import tiling
from torchweld._ops.speech.rnnt_loss.reference import IMPOSSIBLE

_IMPOSSIBLE = tl.constexpr(IMPOSSIBLE)


@triton.jit
def _locate(row: tl.tensor, rows: tl.tensor, tables: tl.tuple, length: tl.tensor, width: tl.tensor) -> tuple:
    """Of rows of logits: the cell, its sample and label, whether it is in use, and the frames and labels after it."""
    if tables[0] is None:
        cell = tl.where(row < rows, row, -1)
    else:
        cell = tl.load(tables[0] + row, mask=row < rows, other=-1)
    sample, t, u = cell // (length * width), cell // width % length, cell % width
    frames_left = tl.load(tables[2] + sample, mask=cell >= 0, other=0) - 1 - t
    labels_left = tl.load(tables[3] + sample, mask=cell >= 0, other=0) - u
    used = (cell >= 0) & (frames_left >= 0) & (labels_left >= 0)
    label = tl.load(tables[1] + sample * (width - 1) + u, mask=used & (labels_left > 0), other=0)
    return cell, sample, label, used, frames_left, labels_left


@Kernel
def rnnt_loss_forward_scores_kernel(
    logits: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    frames: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    rows: tl.int64,
    length: tl.int64,
    width: tl.int64,
    blank: tl.int64,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From one read of a cell's logits, the log-probabilities of its blank and its label. No softmax is stored."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    cell, _sample, label, used, _frames, _labels = _locate(row, rows, (cells, labels, frames, counts), length, width)
    start = logits + row * WIDTH
    row_max, log_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    if NORMALIZE:
        running_max, running_sum = tl.full((ROWS, 1), _IMPOSSIBLE, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)[None, :]
            x = tl.load(start[:, None] + column, mask=used[:, None] & (column < WIDTH), other=float("-inf"))
            running_max, running_sum = add_logits(running_max, running_sum, x.to(tl.float32), STARTS_FINITE=True)
        row_max, log_sum = tl.reshape(running_max, ROWS), tl.log(tl.reshape(running_sum, ROWS))
    tl.store(scores + 4 * cell, row_max, mask=used)
    tl.store(scores + 4 * cell + 1, log_sum, mask=used)
    for step in tl.static_range(2):
        score = tl.load(start + (blank if step == 0 else label), mask=used).to(tl.float32) - row_max - log_sum
        tl.store(scores + 4 * cell + 2 + step, tl.where(score < _IMPOSSIBLE, _IMPOSSIBLE, score), mask=used)


@triton.jit
def _logaddexp(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Only the sum needs float64; what is added to the larger is below 1."""
    return tl.where(a > b, a, b) + tl.log(1.0 + tl.exp(-tl.abs((a - b).to(tl.float32)))).to(tl.float64)


@Kernel
def rnnt_loss_forward_lattice_kernel(
    scores: tl.tensor,
    paths: tl.tensor,
    losses: tl.tensor,
    frames: tl.tensor,
    counts: tl.tensor,
    length: tl.int64,
    width: tl.int64,
    STAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Alpha and beta at once: two programs for each sample sweep its diagonals from opposite corners.

    A diagonal stays in registers, and the next scores are prefetched. `i` and `j` count from the program's corner.
    """
    sample, backwards = (tl.program_id(0) // 2).to(tl.int64), (tl.program_id(0) % 2).to(tl.int64)
    last_frame, count = tl.load(frames + sample) - 1, tl.load(counts + sample)
    sign, j = 1 - 2 * backwards, tl.arange(0, BLOCK)
    end = (sample * length + last_frame) * width + count
    corner = end * backwards + sample * length * width * (1 - backwards)
    # A step's score belongs to the cell that it leaves: going forwards, the one before.
    blanks, emits = scores + 2 - 4 * width * (1 - backwards), scores + 3 - 4 * (1 - backwards)
    last_blank = tl.load(scores + 4 * end + 2).to(tl.float64)
    value = tl.where(j == 0, last_blank * backwards, _IMPOSSIBLE)
    tl.store(paths + 2 * corner + backwards + j, value, mask=j == 0)
    for diagonal in tl.range(1, last_frame + count + 1, num_stages=STAGES):
        i = diagonal - j
        cell, real = corner + sign * (i * width + j), (i >= 0) & (i <= last_frame) & (j <= count)
        stay = tl.load(blanks + 4 * cell, mask=real & (i > 0), other=_IMPOSSIBLE).to(tl.float64)
        emit = tl.load(emits + 4 * cell, mask=real & (j > 0), other=_IMPOSSIBLE).to(tl.float64)
        value = _logaddexp(value + stay, tl.gather(value, tl.maximum(j - 1, 0), 0) + emit)
        tl.store(paths + 2 * cell + backwards, value, mask=real)
    if backwards == 1:
        tl.store(losses + sample + 0 * j, -value, mask=j == count)


@Kernel
def rnnt_loss_backward_kernel(
    logits: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    frames: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    paths: tl.tensor,
    grad_losses: tl.tensor,
    grad_logits: tl.tensor,
    rows: tl.int64,
    length: tl.int64,
    width: tl.int64,
    blank: tl.int64,
    limit: tl.float32,
    fastemit: tl.float32,
    CLAMP: tl.constexpr,
    NORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The logits' gradient from alpha and beta, with the softmax's gradient fused in: one read and one write."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tables = cells, labels, frames, counts
    cell, sample, label, used, frames_left, labels_left = _locate(row, rows, tables, length, width)
    score, beta_at = scores + 4 * cell, paths + 2 * cell + 1
    log_alpha = tl.load(beta_at - 1, mask=used, other=_IMPOSSIBLE)
    log_alpha -= tl.load(paths + 2 * sample * length * width + 1, mask=used, other=0.0)
    beta_blank = tl.load(beta_at + 2 * width, mask=used & (frames_left > 0), other=_IMPOSSIBLE)
    beta_blank = tl.where((frames_left == 0) & (labels_left == 0), 0.0, beta_blank)
    beta_label = tl.load(beta_at + 2, mask=used & (labels_left > 0), other=_IMPOSSIBLE)
    # The share of all the paths that leaves this cell by each step.
    blank_occupancy = tl.exp((log_alpha + tl.load(score + 2, mask=used, other=0.0) + beta_blank).to(tl.float32))
    label_occupancy = tl.exp((log_alpha + tl.load(score + 3, mask=used, other=0.0) + beta_label).to(tl.float32)) * (
        1 + fastemit
    )
    row_max, log_sum = tl.load(score, mask=used, other=0.0), tl.load(score + 1, mask=used, other=0.0)
    grad_loss = tl.load(grad_losses + sample, mask=used, other=0.0)
    blank_occupancy, label_occupancy, label = (
        blank_occupancy[:, None],
        label_occupancy[:, None],
        label.to(tl.int32)[:, None],
    )
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)[None, :]
        offset = row[:, None] * WIDTH + column
        grad = -tl.where(column == blank.to(tl.int32), blank_occupancy, 0.0) - tl.where(
            column == label, label_occupancy, 0.0
        )
        if NORMALIZE:
            x = load(logits + offset, used[:, None] & (column < WIDTH))
            grad += tl.exp2((x - row_max[:, None] - log_sum[:, None]) * LOG2_E) * (blank_occupancy + label_occupancy)
        if CLAMP:
            grad = tl.where(tl.abs(grad) > limit, tl.where(grad < 0, -limit, limit), grad)
        tl.store(grad_logits + offset, grad * grad_loss[:, None], mask=(row < rows)[:, None] & (column < WIDTH))


def _sweep(kernel: Kernel, logits: Tensor, tensors: tuple[Any, ...], *numbers: Any, **constants: Any) -> None:
    classes = logits.shape[-1]
    # A row to a warp, so that no thread works out the place of more than one.
    rows, tile = logits.numel() // classes, tiling(classes, 256, 1024)
    dense = (None if tensor is None else tensor.contiguous() for tensor in (logits, *tensors))
    kernel(cdiv(rows, tile["ROWS"]), *dense, rows, *numbers, **constants, **tile)


def score_cells(scores: Tensor, logits: Tensor, tables: Sequence[Any], blank: int, normalize: bool) -> None:
    """`tables` are the cells of these rows, and the labels, frames and counts."""
    _sweep(rnnt_loss_forward_scores_kernel, logits, (*tables, scores), *scores.shape[1:3], blank, NORMALIZE=normalize)


def walk_lattices(losses: Tensor, scores: Tensor, paths: Tensor, frames: Tensor, counts: Tensor) -> None:
    block = max(next_power_of_2(scores.shape[2]), 32)
    rnnt_loss_forward_lattice_kernel(
        2 * len(losses), scores, paths, losses, frames.contiguous(), counts.contiguous(), *scores.shape[1:3],
        STAGES=4, BLOCK=block, num_warps=min(block // 32, 16),
    )  # fmt: skip


def rnnt_forward(outputs: tuple[Tensor, Tensor, Tensor], logits: Tensor, *arguments: Any) -> None:
    *tables, _length, blank, normalize = arguments
    score_cells(outputs[1], logits, tables, blank, normalize)
    walk_lattices(*outputs, *tables[2:])


def rnnt_backward(grad: Tensor, grad_losses: Tensor, scores: Tensor, paths: Tensor, logits: Tensor, *rest: Any) -> None:
    *tables, blank, normalize, clamp, fastemit = rest
    tensors, (length, width) = (*tables, scores, paths, grad_losses, grad), scores.shape[1:3]
    _sweep(
        rnnt_loss_backward_kernel,
        logits,
        tensors,
        length,
        width,
        blank,
        clamp,
        fastemit,
        CLAMP=clamp > 0,
        NORMALIZE=normalize,
    )
