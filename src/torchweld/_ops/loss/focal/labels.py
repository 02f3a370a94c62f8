"""Spreads class ids over a flat block of logits. Each group of logits, one wide load, reads its rows' labels once."""

import triton
import triton.language as tl

from torchweld._ops.loss.focal.reference import BACKGROUND

_BACKGROUND = tl.constexpr(BACKGROUND)


@triton.jit
def _label(
    pointer: tl.tensor, present: tl.tensor, ignore_index: tl.tensor, CLASSES: tl.constexpr, REAL: tl.constexpr
) -> tuple:
    """The label, whether its row counts, and whether it is valid."""
    label = tl.load(pointer, mask=present, other=_BACKGROUND)
    if REAL > 0:
        label = tl.where(label < ignore_index, _BACKGROUND, label)
    valid = ((label >= _BACKGROUND) & (label < CLASSES)) | (label == ignore_index)
    return label.to(tl.int32), present & (label != ignore_index), valid


@triton.jit
def _lanes_before(end: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    return (1 << tl.minimum(tl.maximum(end, 0), GROUP)) - 1


@triton.jit
def flags(
    targets: tl.tensor,
    ignore_index: tl.tensor,
    block: tl.tuple,
    CLASSES: tl.constexpr,
    REAL: tl.constexpr,
    GROUP: tl.constexpr,
) -> tuple:
    """Which logits are their row's class, and which count. `block` is its start, its groups' places and its size."""
    start, first, size = block
    place, lane = (start % CLASSES).to(tl.int32) + first, tl.arange(0, GROUP)[None, :]
    targets, column = targets + start // CLASSES + place // CLASSES, place % CLASSES
    real: tl.constexpr = REAL if REAL > 0 else CLASSES
    if CLASSES % GROUP == 0:
        label, counted, valid = _label(targets, first < size, ignore_index, CLASSES, REAL)
        truth = label - column == lane
        if real < CLASSES:
            counted = lane < tl.where(counted, real - column, 0)
    else:
        truths, counts = tl.zeros_like(first), tl.zeros_like(first)  # A bit for each lane.
        valid = tl.full(first.shape, True, tl.int1)
        for row in tl.static_range((GROUP - 2) // CLASSES + 2):
            begin = row * CLASSES - column
            present = tl.maximum(begin, 0) < tl.minimum(size - first, GROUP)
            label, counted, fits = _label(targets + row, present, ignore_index, CLASSES, REAL)
            own = tl.where(counted, _lanes_before(begin + real, GROUP) - _lanes_before(begin, GROUP), 0)
            hit = begin + label
            truths |= own & tl.where((hit >= 0) & (hit < GROUP), 1 << (hit & 31), 0)
            counts, valid = counts | own, valid & fits
        truth, counted = truths & (1 << lane) != 0, counts & (1 << lane) != 0
    tl.device_assert(valid, "target out of bounds")
    return truth, counted
