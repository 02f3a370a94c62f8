"""Tiles and launches the cross entropy kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_cpu_indices
from torchweld._core.launch import WITH_ASSERTS, cdiv, dense, next_power_of_2
from torchweld._ops.loss.cross_entropy.row_kernels import cross_entropy_backward_kernel, cross_entropy_forward_kernel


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
    losses, class_weights, statistics = outputs
    classes = logits.shape[1]
    check_cpu_indices("Target", target, classes, ignore_index)
    batches, rows, strides = _geometry(logits)
    tiling = _tiling(classes, strides[2] == 1, False)
    arguments = _shared_arguments(logits, target, weight, statistics, ignore_index, *options)
    cross_entropy_forward_kernel(
        batches * cdiv(rows, tiling["ROWS"]), *arguments, losses, class_weights, None, **tiling, **WITH_ASSERTS
    )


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
    same_alignment = (strides[0] - grad_strides[0]) % 8 == 0 and (strides[1] - grad_strides[1]) % 8 == 0
    arguments = _shared_arguments(logits, target, weight, statistics, ignore_index, *options)
    programs = batches * cdiv(rows, tiling["ROWS"]) * cdiv(classes, tiling["BLOCK"])
    same_alignment = same_alignment and bool(tiling["PEEL"])
    cross_entropy_backward_kernel(
        programs,
        *arguments,
        grad_losses.contiguous(),
        grad,
        *grad_strides,
        vocabulary,
        SAME_ALIGNMENT=same_alignment,
        **tiling,
    )


_IN_PLACE_TILING = {"PEEL": True, "ROWS": 1, "BLOCK": 32768, "num_warps": 32}


def cross_entropy_in_place(
    losses: Tensor, grad_losses: Tensor, logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> None:
    """Both directions at once, on `[rows, classes, 1]` logits of adjacent classes, which become their gradient."""
    rows, classes, _ = logits.shape
    class_weights, statistics = torch.empty_like(losses), losses.new_empty(rows, 1, 2)
    if classes < _IN_PLACE_TILING["BLOCK"]:
        cross_entropy_forward((losses, class_weights, statistics), logits, target, weight, *options)
        cross_entropy_backward(logits, grad_losses, statistics, logits, target, weight, *options)
        return
    check_cpu_indices("Target", target, classes, options[0])
    arguments = _shared_arguments(logits, target, weight, statistics, *options)
    cross_entropy_forward_kernel(
        rows, *arguments, losses, class_weights, grad_losses.contiguous(), **_IN_PLACE_TILING, **WITH_ASSERTS
    )
