"""The focal loss kernel, which serves both directions. It sees the logits as one flat run, whatever their width."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.kernels import LOG2_E
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv
from torchweld._ops.loss.focal.labels import flags
from torchweld._ops.loss.focal.reference import BACKGROUND

_BLOCK = 2048


@triton.jit
def _logistic_parts(x: tl.tensor, PRECISE: tl.constexpr) -> tuple:
    """The sigmoids of `x` and of `-x`, and `log(1 + exp(-|x|))`. Each keeps its digits when it is tiny."""
    decay = tl.exp2(tl.abs(x) * -LOG2_E)
    base = 1.0 + decay
    upper = 1.0 / base if PRECISE else tl.rsqrt(base * base)
    # A minimax fit of log(1 + d) / d on [0, 1], within 3.3e-8.
    tail = 0.191536534 + decay * (-0.137537988 + decay * (0.079204491 + decay * (-0.0300657631 + decay * 0.0053648166)))
    ratio = 1 + decay * (-0.49999648 + decay * (0.333213226 + decay * (-0.248571633 + decay * tail)))
    return tl.where(x < 0, decay * upper, upper), tl.where(x < 0, upper, decay * upper), decay * ratio


@triton.jit
def _modulation(one_minus_pt: tl.tensor, GAMMA: tl.constexpr) -> tuple:
    """`one_minus_pt ** GAMMA` and its derivative."""
    if GAMMA == 2:
        modulation, modulation_slope = one_minus_pt * one_minus_pt, 2 * one_minus_pt
    else:
        one_minus_pt = tl.maximum(one_minus_pt, 1e-37)
        modulation = tl.exp2(tl.log2(one_minus_pt) * GAMMA)
        modulation_slope = modulation / one_minus_pt * GAMMA
    return modulation, modulation_slope


@triton.jit
def _soft_target_loss(
    x: tl.tensor, target: tl.tensor, numbers: tl.tuple, GAMMA: tl.constexpr, PRECISE: tl.constexpr
) -> tuple:
    """The loss and its slope, for targets between 0 and 1."""
    positive, negative, smoothing = numbers
    p, one_minus_p, softplus = _logistic_parts(x, PRECISE)
    smoothed = target * (1 - smoothing) + smoothing * 0.5
    entropy = softplus + x * tl.where(x < 0, -smoothed, 1 - smoothed)
    modulation, modulation_slope = _modulation(target * one_minus_p + (1 - target) * p, GAMMA)
    slope = modulation * ((1 - smoothed) * p - smoothed * one_minus_p) + entropy * (
        modulation_slope * (p * one_minus_p)
    ) * (1 - 2 * target)
    weight = target * positive + (1 - target) * negative
    return modulation * entropy * weight, slope * weight


@triton.jit
def _hard_target_loss(
    x: tl.tensor, target: tl.tensor, numbers: tl.tuple, GAMMA: tl.constexpr, PRECISE: tl.constexpr
) -> tuple:
    """The same for boolean targets, in half the instructions: a true one is a false one with the logit negated."""
    positive, negative, smoothing = numbers
    x, half = tl.where(target, -x, x), smoothing * 0.5
    one_minus_pt, pt, softplus = _logistic_parts(x, PRECISE)
    entropy = softplus + (tl.maximum(x, 0.0) - half * x)
    modulation = _modulation(one_minus_pt, GAMMA)[0]
    slope = modulation * (one_minus_pt - half + GAMMA * entropy * pt)
    return modulation * entropy * tl.where(target, positive, negative), slope * tl.where(target, -positive, negative)


@triton.jit
def _read(pointer: tl.tensor, inside: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """A mask that can change at any element forbids wide loads, so a `whole` block goes without. None keeps it."""
    if whole is not None and whole:
        values = tl.load(pointer)
    else:
        values = tl.load(pointer, mask=inside, other=0.0)
    return values.to(tl.float32)


@triton.jit
def _write(pointer: tl.tensor, values: tl.tensor, inside: tl.tensor, whole: tl.tensor) -> None:
    if whole is not None and whole:
        tl.store(pointer, values)
    else:
        tl.store(pointer, values, mask=inside)


def _name(grad_out: object, slopes: object) -> str:
    direction = "backward" if grad_out is not None else "forward" if slopes is None else "forward_backward"
    return f"focal_loss_{direction}_kernel"


@Kernel.named(_name)
def focal_loss_kernel(
    inputs: tl.tensor,
    targets: tl.tensor,
    grad_out: tl.tensor,
    out: tl.tensor,
    slopes: tl.tensor,
    positive: tl.float32,
    negative: tl.float32,
    smoothing: tl.float32,
    ignore_index: tl.int64,
    elements: tl.int64,
    GAMMA: tl.constexpr,
    CLASSES: tl.constexpr,
    REAL: tl.constexpr,
    SUMMED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The loss or its gradient in one pass, with one exponential for each logit and no one-hot targets."""
    start, first = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK // GROUP)[:, None] * GROUP
    place, size = first + tl.arange(0, GROUP)[None, :], tl.minimum(elements - start, BLOCK).to(tl.int32)
    offset = start + place
    if CLASSES is not None and CLASSES % GROUP == 0:
        inside, whole = first < size, None
    else:
        inside, whole = place < size, size == BLOCK
    x = _read(inputs + offset, inside, whole)
    if SUMMED and grad_out is not None:
        grad = tl.load(grad_out).to(tl.float32)
        positive, negative = positive * grad, negative * grad
    numbers = positive, negative, smoothing
    precise: tl.constexpr = inputs.dtype.element_ty == tl.float32
    if CLASSES is None:
        loss, slope = _soft_target_loss(x, _read(targets + offset, inside, whole), numbers, GAMMA, precise)
        counted = inside
    else:
        target, counted = flags(targets, ignore_index, (start, first, size), CLASSES, REAL, GROUP)
        loss, slope = _hard_target_loss(x, target, numbers, GAMMA, precise)
    if slopes is not None:
        _write(slopes + offset, tl.where(counted, slope, 0.0), inside, whole)
    if grad_out is not None:
        if not SUMMED:
            slope *= _read(grad_out + offset, inside, whole)
        _write(out + offset, tl.where(counted, slope, 0.0), inside, whole)
    elif SUMMED:
        tl.store(out + tl.program_id(0), tl.sum(tl.where(counted, loss, 0.0)))
    else:
        _write(out + offset, tl.where(counted, loss, 0.0), inside, whole)


def _launch(
    inputs: Tensor, targets: Tensor, grad_out: Tensor | None, out: Tensor, slopes: Tensor | None, summed: bool,
    *options: Any,
) -> None:  # fmt: skip
    alpha, gamma, smoothing, ignore_index, real_classes = options
    classes = None if targets.is_floating_point() else inputs.shape[-1]
    checks = WITH_ASSERTS if grad_out is None else {}  # Labels index nothing, so only forward need report them.
    focal_loss_kernel(
        cdiv(inputs.numel(), _BLOCK), inputs.contiguous(), targets.contiguous(), grad_out, out, slopes,
        *((alpha, 1 - alpha) if alpha >= 0 else (1.0, 1.0)), smoothing, ignore_index, inputs.numel(),
        GAMMA=gamma, CLASSES=classes, REAL=real_classes, SUMMED=summed, GROUP=8, BLOCK=_BLOCK, **checks,
    )  # fmt: skip


def _evaluate(out: Tensor, slopes: Tensor | None, inputs: Tensor, targets: Tensor, summed: bool, *options: Any) -> None:
    if not targets.is_floating_point():
        lowest = torch.iinfo(targets.dtype).min if options[4] else BACKGROUND
        check_cpu_indices("Target", targets, inputs.shape[-1], options[3], lowest)
    results = out.new_empty(cdiv(inputs.numel(), _BLOCK)) if summed else out
    _launch(inputs, targets, None, results, slopes, summed, *options)
    if summed:
        torch.sum(results, 0, out=out)


def focal_forward(out: Tensor, inputs: Tensor, targets: Tensor, *arguments: Any) -> None:
    *options, summed, _ = arguments
    _evaluate(out, None, inputs, targets, summed, *options)


def focal_sum_and_slopes(outputs: tuple[Tensor, Tensor], inputs: Tensor, targets: Tensor, *options: Any) -> None:
    _evaluate(*outputs, inputs, targets, True, *options)


def focal_backward(grad: Tensor, grad_out: Tensor, inputs: Tensor, targets: Tensor, *options: Any) -> None:
    _launch(inputs, targets, grad_out.contiguous(), grad, None, grad_out.dim() == 0, *options)
