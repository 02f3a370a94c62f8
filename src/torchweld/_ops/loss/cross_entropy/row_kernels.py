"""The cross entropy kernels. They see the logits as `[batches, rows, classes]` with any strides.

A long row of adjacent classes is *peeled*: its body runs from one 16-byte boundary to another, and the few classes
around the body go in a small tile of their own. A vocabulary such as 30,522 thus gets wide loads on every row.
"""

import triton
import triton.language as tl

from torchweld._core.kernels import LOG2_E, load, tanh
from torchweld._core.launch import Kernel
from torchweld._core.softmax_kernels import (
    add_logits,
)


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
        tanh_x = tanh(x * (1.0 / softcap))
        capped, slope = tanh_x * softcap, 1.0 - tanh_x * tanh_x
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
    row_max, row_sum, centered_sum = running
    x, _ = _cap(tl.load(pointer, mask=mask, other=-float("inf")).to(tl.float32), softcap)
    if softcap is not None:
        x = tl.where(mask, x, -float("inf"))
    if pivot is not None:
        deviation = tl.where(mask, x - pivot, 0.0)
        if weight is not None:
            deviation *= load(weight + column, mask)
        centered_sum += tl.sum(deviation, 1)[:, None]
    row_max, row_sum = add_logits(row_max, row_sum, x, STARTS_FINITE=False)
    return row_max, row_sum, centered_sum


@triton.jit
def _read_label(
    target: tl.tensor, weight: tl.tensor, live: tl.tensor, classes: tl.tensor, ignore_index: tl.tensor
) -> tuple:
    """The label, whether it counts, and its class weight. A label out of range indexes nothing."""
    label = tl.load(target, mask=live, other=0)
    counted = live & (label != ignore_index) & (label >= 0) & (label < classes)
    if weight is None:
        class_weight = counted.to(tl.float32)
    else:
        class_weight = load(weight + label, counted)
    return label, counted, class_weight


@triton.jit
def _gradient_terms(
    grad_loss: tl.tensor,
    per_row: tl.tuple,
    weight: tl.tensor,
    mean_weight: tl.tensor,
    classes: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
) -> tuple:
    """What `_store_gradient` needs of each row, and what smoothing takes from every class."""
    counted, class_weight, row_max, log_sum = per_row
    # The mean of no labels sends back an infinite gradient, which must not reach the zeros of ignored rows.
    grad_loss = tl.where(counted, grad_loss, 0.0)
    label_term = grad_loss * class_weight
    softmax_scale = label_term * 2.0 * z_loss * (row_max + log_sum)
    smoothing_term = grad_loss * 0.0
    if smoothing is not None:
        smoothing_term = grad_loss * smoothing / classes
        label_term *= 1.0 - smoothing
        if weight is None:
            softmax_scale += grad_loss * smoothing
        else:
            softmax_scale += grad_loss * smoothing * tl.load(mean_weight)
    return (counted, row_max, log_sum, softmax_scale + label_term, label_term), smoothing_term


@triton.jit
def _store_gradient(
    destination: tl.tensor,
    source: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    label: tl.tensor,
    terms: tl.tuple,
    smoothing_term: tl.tensor,
    weight: tl.tensor,
    softcap: tl.tensor,
) -> None:
    counted, row_max, log_sum, softmax_scale, label_term = terms
    x, slope = _cap(load(source, mask & counted), softcap)
    grad = tl.exp2((x - row_max) * LOG2_E - log_sum * LOG2_E) * softmax_scale - tl.where(
        column == label, label_term, 0.0
    )
    if smoothing_term is not None:
        if weight is None:
            grad -= smoothing_term
        else:
            grad -= smoothing_term * load(weight + column, mask)
    tl.store(destination, grad * slope, mask=mask)


@triton.jit
def _store_peeled_block(
    grad: tl.tensor,
    logits: tl.tensor,
    place: tl.tuple,
    label: tl.tensor,
    terms: tl.tuple,
    smoothing_term: tl.tensor,
    weight: tl.tensor,
    softcap: tl.tensor,
    SAME_ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of a row's body, and with the first the classes around the body."""
    start, source, first, classes = place
    head, length, edge, on_edge = _peel(start, classes)
    if first == 0:
        _store_gradient(
            grad + start + edge, logits + source + edge, edge, on_edge, label, terms, smoothing_term, weight, softcap
        )
    source = (source + 7) // 8 * 8 if SAME_ALIGNMENT else source + head
    lane = tl.arange(0, BLOCK)[None, :]
    mask = lane < tl.minimum(length - first, BLOCK).to(tl.int32) // 8 * 8
    # Counting classes from this block's first keeps the comparison with the label in 32 bits.
    nearby = tl.minimum(tl.maximum(label - head - first, -1), BLOCK).to(tl.int32)
    _store_gradient(
        grad + (start + 7) // 8 * 8 + first + lane, logits + source + first + lane, lane, mask,
        nearby, terms, smoothing_term, None if weight is None else weight + head + first, softcap,
    )  # fmt: skip


@Kernel.named(lambda grad_losses: f"cross_entropy_forward{'' if grad_losses is None else '_backward'}_kernel")
def cross_entropy_forward_kernel(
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
    class_weights: tl.tensor,
    grad_losses: tl.tensor,
    PEEL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row's loss from one read of its logits, under an online softmax. No probability is stored.

    With `grad_losses`, a peeled row is then overwritten with its gradient, while it is still in the L2 cache.
    """
    batch, first_row, row, position, live = _locate(tl.program_id(0).to(tl.int64), rows, ROWS)
    label, counted, class_weight = _read_label(target + position, weight, live, classes, ignore_index)
    tl.device_assert(counted | (label == ignore_index) | ~live, "cross_entropy: a target is out of bounds")
    row_logits = logits + batch * batch_stride + row * row_stride
    label_logit, _ = _cap(load(row_logits + label * class_stride, counted), softcap)
    # Summing about a logit of the row keeps a large common offset out of the sum.
    pivot = None if smoothing is None else tl.where(tl.abs(label_logit) == float("inf"), 0.0, label_logit)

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
    row_max, row_sum, centered_sum = running

    log_sum = tl.log(row_sum)
    loss = class_weight * (row_max - label_logit + log_sum)
    if smoothing is not None:
        uniform = row_max - pivot + log_sum
        if weight is not None:
            uniform *= tl.load(mean_weight)
        loss = (1.0 - smoothing) * loss + smoothing * (uniform - centered_sum / classes)
    loss += class_weight * z_loss * (row_max + log_sum) * (row_max + log_sum)
    tl.store(losses + position, tl.where(counted, loss, 0.0), mask=live)
    tl.store(class_weights + position, class_weight, mask=live)
    row_max, log_sum = tl.where(counted, row_max, 0.0), tl.where(counted, log_sum, 0.0)
    tl.store(statistics + position * 2, row_max, mask=live)
    tl.store(statistics + position * 2 + 1, log_sum, mask=live)

    if grad_losses is not None:
        tl.debug_barrier()  # Every warp has read the label's logit.
        terms, smoothing_term = _gradient_terms(
            load(grad_losses + position, live), (counted, class_weight, row_max, log_sum),
            weight, mean_weight, classes, smoothing, z_loss,
        )  # fmt: skip
        start = batch * batch_stride + first_row * row_stride
        blocks = tl.cdiv(classes, BLOCK)
        for block in range(blocks):
            _store_peeled_block(
                logits, logits, (start, start, (blocks - 1 - block) * BLOCK, classes), label, terms,
                None if smoothing is None else smoothing_term, weight, softcap, True, BLOCK,
            )  # fmt: skip


@Kernel
def cross_entropy_backward_kernel(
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
    SAME_ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Softmax minus the label, from the saved statistics: one read and one write, with no sum along the row.

    `grad` may be the logits themselves. With `SAME_ALIGNMENT`, the two cross 16-byte boundaries at the same classes.
    `vocabulary` is the first class and the count of all classes, if these logits are a part of them.
    """
    blocks = tl.cdiv(classes, BLOCK).to(tl.int32)
    first = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    batch, first_row, row, position, live = _locate((tl.program_id(0) // blocks).to(tl.int64), rows, ROWS)
    all_classes = classes if vocabulary is None else vocabulary[1]
    label, counted, class_weight = _read_label(target + position, weight, live, all_classes, ignore_index)
    row_max, log_sum = load(statistics + position * 2, live), load(statistics + position * 2 + 1, live)
    terms, smoothing_term = _gradient_terms(
        load(grad_losses + position, live), (counted, class_weight, row_max, log_sum),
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
            None if smoothing is None else smoothing_term, weight, softcap, SAME_ALIGNMENT, BLOCK,
        )  # fmt: skip
    else:
        lane = tl.arange(0, BLOCK)[None, :]
        column = first + lane
        _store_gradient(
            grad + batch * grad_batch_stride + row * grad_row_stride + column * grad_class_stride,
            logits + batch * batch_stride + row * row_stride + column * class_stride, column, live & (column < classes),
            label, terms, None if smoothing is None else smoothing_term, weight, softcap,
        )  # fmt: skip
