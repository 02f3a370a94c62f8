"""The cross entropy kernels. They see the logits as `[batches, rows, classes]` with any strides.

A long row of adjacent classes is *peeled*: its body runs from one 16-byte boundary to another, and the few classes
around the body go in a small tile of their own. A vocabulary such as 30,522 thus gets wide loads on every row.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.kernels import LOG2_E, load, tanh
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense, next_power_of_2


@triton.jit
def _locate(tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tuple:
    tiles = tl.cdiv(rows, ROWS)
    batch, first_row = tile // tiles, tile % tiles * ROWS
    row = first_row + tl.arange(0, ROWS)[:, None]
    return batch, first_row, row, batch * rows + row, row < rows


@triton.jit
def _peel(start: tl.tensor, classes: tl.tensor) -> tuple:
    """For a row at offset `start`: the body's first class and length, and the classes outside it with their mask."""
    head = tl.minimum(-start & 7, classes).to(tl.int32)
    length = (classes - head) // 8 * 8
    lane = tl.arange(0, 16)[None, :]
    edge = tl.where(lane < head, lane, lane + length)
    return head, length, edge, edge < classes


@triton.jit
def _cap(x: tl.tensor, softcap: tl.tensor) -> tuple:
    """The capped logits and their derivative."""
    if softcap is None:
        capped, slope = x, 1.0
    else:
        squashed = tanh(x * (1.0 / softcap))
        capped, slope = squashed * softcap, 1.0 - squashed * squashed
    return capped, slope


@triton.jit
def _accumulate(
    running: tl.tuple,
    pointer: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    pivot: tl.tensor,
    softcap: tl.tensor,
) -> tuple:
    """Adds a tile to each row's largest logit, sum of exponentials under it, and weighted sum about `pivot`."""
    peak, total, spread = running
    x, _ = _cap(tl.load(pointer, mask=mask, other=-float("inf")).to(tl.float32), softcap)
    if softcap is not None:
        x = tl.where(mask, x, -float("inf"))
    if pivot is not None:
        deviation = tl.where(mask, x - pivot, 0.0)
        if weight is not None:
            deviation *= load(weight + column, mask)
        spread += tl.sum(deviation, 1)[:, None]
    higher = tl.maximum(peak, tl.max(x, 1)[:, None])
    base = tl.where(higher == -float("inf"), 0.0, higher)
    total = total * tl.exp2((peak - base) * LOG2_E) + tl.sum(tl.exp2((x - base) * LOG2_E), 1)[:, None]
    return higher, total, spread


@triton.jit
def _read_label(
    target: tl.tensor, weight: tl.tensor, live: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple:
    """The label, whether it counts, and its class weight. A label out of range indexes nothing."""
    label = tl.load(target, mask=live, other=0)
    counted = live & (label != ignore_index) & (label >= 0) & (label < classes)
    if weight is None:
        share = counted.to(tl.float32)
    else:
        share = load(weight + label, counted)
    return label, counted, share


@triton.jit
def _gradient_terms(
    upstream: tl.tensor,
    per_row: tl.tuple,
    weight: tl.tensor,
    mean_weight: tl.tensor,
    classes: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
) -> tuple:
    """What `_store_gradient` needs of each row, and what smoothing takes from every class."""
    counted, share, peak, log_total = per_row
    # The mean of no labels sends back an infinite gradient, which must not reach the zeros of ignored rows.
    upstream = tl.where(counted, upstream, 0.0)
    on_label = upstream * share
    on_probability = on_label * 2.0 * z_loss * (peak + log_total)
    on_all = upstream * 0.0
    if smoothing is not None:
        on_all = upstream * smoothing / classes
        on_label *= 1.0 - smoothing
        if weight is None:
            on_probability += upstream * smoothing
        else:
            on_probability += upstream * smoothing * tl.load(mean_weight)
    return (counted, peak, log_total, on_probability + on_label, on_label), on_all


@triton.jit
def _store_gradient(
    destination: tl.tensor,
    source: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    label: tl.tensor,
    terms: tl.tuple,
    on_all: tl.tensor,
    weight: tl.tensor,
    softcap: tl.tensor,
) -> None:
    counted, peak, log_total, on_probability, on_label = terms
    x, slope = _cap(load(source, mask & counted), softcap)
    grad = tl.exp2((x - peak) * LOG2_E - log_total * LOG2_E) * on_probability - tl.where(column == label, on_label, 0.0)
    if on_all is not None:
        if weight is None:
            grad -= on_all
        else:
            grad -= on_all * load(weight + column, mask)
    tl.store(destination, grad * slope, mask=mask)


@triton.jit
def _store_peeled_block(
    grad: tl.tensor,
    logits: tl.tensor,
    place: tl.tuple,
    label: tl.tensor,
    terms: tl.tuple,
    on_all: tl.tensor,
    weight: tl.tensor,
    softcap: tl.tensor,
    IN_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of a row's body, and with the first the classes around the body."""
    start, source, first, classes = place
    head, length, edge, on_edge = _peel(start, classes)
    if first == 0:
        _store_gradient(
            grad + start + edge, logits + source + edge, edge, on_edge, label, terms, on_all, weight, softcap
        )
    source = (source + 7) // 8 * 8 if IN_STEP else source + head
    lane = tl.arange(0, BLOCK)[None, :]
    mask = lane < tl.minimum(length - first, BLOCK).to(tl.int32) // 8 * 8
    # Counting classes from this block's first keeps the comparison with the label in 32 bits.
    nearby = tl.minimum(tl.maximum(label - head - first, -1), BLOCK).to(tl.int32)
    _store_gradient(
        grad + (start + 7) // 8 * 8 + first + lane, logits + source + first + lane, lane, mask,
        nearby, terms, on_all, None if weight is None else weight + head + first, softcap,
    )  # fmt: skip


@Kernel
def _forward(
    logits: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    mean_weight: tl.tensor,
    statistics: tl.tensor,
    rows: tl.int64,
    classes: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.float32,
    losses: tl.tensor,
    shares: tl.tensor,
    grad_losses: tl.tensor,
    PEEL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `grad_losses`, a peeled row is then overwritten with its gradient, while it is still in the L2 cache."""
    batch, first_row, row, position, live = _locate(tl.program_id(0).to(tl.int64), rows, ROWS)
    label, counted, share = _read_label(target + position, weight, live, classes, ignore_index)
    tl.device_assert(counted | (label == ignore_index) | ~live, "cross_entropy: a target is out of bounds")
    row_logits = logits + batch * batch_stride + row * row_stride
    picked, _ = _cap(load(row_logits + label * class_stride, counted), softcap)
    # Summing about a logit of the row keeps a large common offset out of the sum.
    pivot = None if smoothing is None else tl.where(tl.abs(picked) == float("inf"), 0.0, picked)

    zeros = tl.zeros((ROWS, 1), tl.float32)
    running = (zeros - float("inf"), zeros, zeros)
    lane = tl.arange(0, BLOCK)[None, :]
    if PEEL:
        if tl.max(counted.to(tl.int32)) > 0:
            start = batch * batch_stride + first_row * row_stride
            head, length, edge, on_edge = _peel(start, classes)
            running = _accumulate(running, logits + start + edge, edge, on_edge, weight, pivot, softcap)
            body = logits + (start + 7) // 8 * 8
            for first in range(0, length, BLOCK):
                mask = lane < tl.minimum(length - first, BLOCK).to(tl.int32) // 8 * 8
                running = _accumulate(running, body + first + lane, head + first + lane, mask, weight, pivot, softcap)
    else:
        for first in range(0, classes, BLOCK):
            column = first + lane.to(tl.int64)
            mask = counted & (column < classes)
            running = _accumulate(running, row_logits + column * class_stride, column, mask, weight, pivot, softcap)
    peak, total, spread = running

    log_total = tl.log(total)
    loss = share * (peak - picked + log_total)
    if smoothing is not None:
        uniform = peak - pivot + log_total
        if weight is not None:
            uniform *= tl.load(mean_weight)
        loss = (1.0 - smoothing) * loss + smoothing * (uniform - spread / classes)
    loss += share * z_loss * (peak + log_total) * (peak + log_total)
    tl.store(losses + position, tl.where(counted, loss, 0.0), mask=live)
    tl.store(shares + position, share, mask=live)
    peak, log_total = tl.where(counted, peak, 0.0), tl.where(counted, log_total, 0.0)
    tl.store(statistics + position * 2, peak, mask=live)
    tl.store(statistics + position * 2 + 1, log_total, mask=live)

    if grad_losses is not None:
        tl.debug_barrier()  # Every warp has read the label's logit.
        terms, on_all = _gradient_terms(
            load(grad_losses + position, live), (counted, share, peak, log_total),
            weight, mean_weight, classes, smoothing, z_loss,
        )  # fmt: skip
        start = batch * batch_stride + first_row * row_stride
        blocks = tl.cdiv(classes, BLOCK)
        for block in range(blocks):
            _store_peeled_block(
                logits, logits, (start, start, (blocks - 1 - block) * BLOCK, classes), label, terms,
                None if smoothing is None else on_all, weight, softcap, True, BLOCK,
            )  # fmt: skip


@Kernel
def _backward(
    logits: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    class_stride: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    mean_weight: tl.tensor,
    statistics: tl.tensor,
    rows: tl.int64,
    classes: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.tensor,
    softcap: tl.tensor,
    z_loss: tl.float32,
    grad_losses: tl.tensor,
    grad: tl.tensor,
    grad_batch_stride: tl.tensor,
    grad_row_stride: tl.tensor,
    grad_class_stride: tl.tensor,
    vocabulary: tl.tensor,
    PEEL: tl.constexpr,
    IN_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`grad` may be the logits themselves. `IN_STEP` says that the two cross 16-byte boundaries at the same classes.

    `vocabulary` is the first class and the count of all classes, if these logits are a part of them.
    """
    blocks = tl.cdiv(classes, BLOCK).to(tl.int32)
    first = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    batch, first_row, row, position, live = _locate((tl.program_id(0) // blocks).to(tl.int64), rows, ROWS)
    all_classes = classes if vocabulary is None else vocabulary[1]
    label, counted, share = _read_label(target + position, weight, live, all_classes, ignore_index)
    peak, log_total = load(statistics + position * 2, live), load(statistics + position * 2 + 1, live)
    terms, on_all = _gradient_terms(
        load(grad_losses + position, live), (counted, share, peak, log_total),
        weight, mean_weight, all_classes, smoothing, z_loss,
    )  # fmt: skip
    if vocabulary is not None:
        label -= vocabulary[0]
        if weight is not None:
            weight += vocabulary[0]
    if PEEL:
        start = batch * grad_batch_stride + first_row * grad_row_stride
        _store_peeled_block(
            grad, logits, (start, batch * batch_stride + first_row * row_stride, first, classes), label, terms,
            None if smoothing is None else on_all, weight, softcap, IN_STEP, BLOCK,
        )  # fmt: skip
    else:
        lane = tl.arange(0, BLOCK)[None, :]
        column = first + lane
        _store_gradient(
            grad + batch * grad_batch_stride + row * grad_row_stride + column * grad_class_stride,
            logits + batch * batch_stride + row * row_stride + column * class_stride, column, live & (column < classes),
            label, terms, None if smoothing is None else on_all, weight, softcap,
        )  # fmt: skip


@functools.cache
def _tiling(classes: int, adjacent: bool, backward: bool) -> dict[str, int]:
    if adjacent and classes >= 1024:
        block = min(next_power_of_2(classes), 8192 if backward else 4096)
        return {"PEEL": True, "ROWS": 1, "BLOCK": block, "num_warps": max(block // 1024, 4)}
    block = min(max(next_power_of_2(classes), 4), 1024 if adjacent else 16)
    return {"PEEL": False, "ROWS": min(2048 // block, 256), "BLOCK": block, "num_warps": 4}


def _geometry(logits: Tensor) -> tuple[int, int, tuple[int, int, int]]:
    """The batches, rows and strides of `[batch, classes, positions]` logits as `[batches, rows, classes]`."""
    batch, _, positions = logits.shape
    batch_stride, class_stride, position_stride = logits.stride()
    if positions == 1:
        return 1, batch, (0, batch_stride, class_stride)
    return batch, positions, (batch_stride, position_stride, class_stride)


def _shared_arguments(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
) -> tuple:
    _, rows, strides = _geometry(logits)
    mean_weight = weight.float().mean() if weight is not None and smoothing else None
    return (
        logits, *strides, target.contiguous(), dense(weight), mean_weight, statistics.contiguous(),
        rows, logits.shape[1], ignore_index, smoothing or None, softcap or None, z_loss,
    )  # fmt: skip


def cross_entropy_forward(
    outputs: tuple[Tensor, Tensor, Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    *options: float,
) -> None:
    losses, shares, statistics = outputs
    classes = logits.shape[1]
    check_cpu_indices("Target", target, classes, ignore_index)
    batches, rows, strides = _geometry(logits)
    tiling = _tiling(classes, strides[2] == 1, False)
    arguments = _shared_arguments(logits, target, weight, statistics, ignore_index, *options)
    _forward(batches * cdiv(rows, tiling["ROWS"]), *arguments, losses, shares, None, **tiling, **WITH_ASSERTS)


def cross_entropy_backward(
    grad: Tensor,
    grad_losses: Tensor,
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    *options: float,
    vocabulary: tuple[int, int] | None = None,
) -> None:
    classes = logits.shape[1]
    batches, rows, strides = _geometry(logits)
    _, _, grad_strides = _geometry(grad)
    tiling = _tiling(classes, strides[2] == 1 and grad_strides[2] == 1, True)
    in_step = (strides[0] - grad_strides[0]) % 8 == 0 and (strides[1] - grad_strides[1]) % 8 == 0
    arguments = _shared_arguments(logits, target, weight, statistics, ignore_index, *options)
    programs = batches * cdiv(rows, tiling["ROWS"]) * cdiv(classes, tiling["BLOCK"])
    in_step = in_step and bool(tiling["PEEL"])
    _backward(
        programs, *arguments, grad_losses.contiguous(), grad, *grad_strides, vocabulary, IN_STEP=in_step, **tiling
    )


_IN_PLACE_TILING = {"PEEL": True, "ROWS": 1, "BLOCK": 32768, "num_warps": 32}


def cross_entropy_in_place(
    losses: Tensor, grad_losses: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> None:
    """Both directions at once, on `[rows, classes, 1]` logits of adjacent classes, which become their gradient."""
    rows, classes, _ = logits.shape
    shares, statistics = torch.empty_like(losses), losses.new_empty(rows, 1, 2)
    if classes < _IN_PLACE_TILING["BLOCK"]:
        cross_entropy_forward((losses, shares, statistics), logits, target, weight, *options)
        cross_entropy_backward(logits, grad_losses, statistics, logits, target, weight, *options)
        return
    check_cpu_indices("Target", target, classes, options[0])
    arguments = _shared_arguments(logits, target, weight, statistics, *options)
    _forward(rows, *arguments, losses, shares, grad_losses.contiguous(), **_IN_PLACE_TILING, **WITH_ASSERTS)
