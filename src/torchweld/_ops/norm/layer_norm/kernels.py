"""Tiles and launches the norms' kernels.

A program holds whole rows in registers, so each tensor is read once. A row is held as `PIECES` tiles of `BLOCK`
columns, which fits widths such as 768 and 12,288 with no idle lanes. A row too wide for that is cut into slabs, and the
kernel runs twice: first to measure each slab, then to apply the merged result.

With `SEGMENTS`, the weight and the bias have that many rows, which the input's rows take in turn. A row's
statistics are its mean and rstd, and if they have three `PARTS`, what the mean lost in rounding.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.kernels import sum_partials
from torchweld._core.launch import as_rows, cdiv, dense, multiprocessors, next_power_of_2
from torchweld._core.random import dropout_levels
from torchweld._ops.norm.layer_norm.backward_kernels import norm_backward_kernel
from torchweld._ops.norm.layer_norm.forward_kernels import APPLY, MEASURE, WHOLE, norm_forward_kernel, op_name


class _Tiling(NamedTuple):
    WIDTH: int
    ROWS: int
    BLOCK: int
    PIECES: int
    SLABS: int
    num_warps: int


def _tiling(width: int, widest: int, per_thread: int, warps: int) -> _Tiling:
    """Covers a row with at most seven pieces, and takes enough rows to give each thread about `per_thread` elements."""
    if width > widest:
        return _Tiling(width, 1, 4096, 1, cdiv(width, 4096), 8)
    block = max(next_power_of_2(width), 8)
    while block > 256 and cdiv(width, block // 2) <= 7 and cdiv(width, block) * block > width + width // 16:
        block //= 2
    pieces = cdiv(width, block)
    # Each thread takes at least eight adjacent elements of a piece: one 16-byte load.
    warps = min(warps, max(block // 256, 2))
    rows = max(warps * 32 * max(next_power_of_2(per_thread // pieces + 1) // 2, 8) // block, 1)
    return _Tiling(width, rows, block, pieces, 1, warps)


@functools.cache
def _forward_constants(
    width: int, unit_offset: bool, center: bool, segments: int, relu: bool, parts: int
) -> dict[str, int]:
    warps = min(max(next_power_of_2(width) // 1024, 2), 8 if width <= 16384 else 16)
    tiling = _tiling(width, widest=32768, per_thread=32, warps=warps)
    return {
        "UNIT_OFFSET": unit_offset,
        "CENTER": center,
        "SEGMENTS": segments,
        "RELU": relu,
        "PARTS": parts,
        **tiling._asdict(),
    }


@functools.cache
def _backward_plan(width: int, bytes_per_element: int) -> tuple[dict[str, int], int]:
    """The kernel's constants, and how many workers share a multiprocessor: eight warps' worth, since they prefetch."""
    per_thread = 32 if bytes_per_element <= 4 else 16
    tiling = _tiling(width, widest=12288, per_thread=per_thread, warps=4 if width <= 2048 else 8)
    resident = 8 // tiling.num_warps
    # Up to two tiles are prefetched, through 96 KiB of shared memory. `Kernel.build` takes fewer where a card has less.
    tile_bytes = tiling.ROWS * tiling.BLOCK * tiling.PIECES * bytes_per_element
    stages = 1 + min(96 * 1024 // (resident * tile_bytes), 2)
    return {**tiling._asdict(), "STAGES": stages}, resident


def _merge_slabs(measured: Tensor, width: int, slab_width: int, eps: float, statistics: Tensor) -> None:
    means, variances = measured[..., :2].double().unbind(2)
    starts = torch.arange(0, width, slab_width, device=measured.device, dtype=torch.float64)
    shares = (width - starts).clamp(max=slab_width) / width
    mean = (means * shares).sum(1, keepdim=True)
    variance = ((variances + (means - mean).square()) * shares).sum(1, keepdim=True)
    parts = [mean, torch.rsqrt(variance + eps)] + [torch.zeros_like(mean)] * (statistics.shape[-1] - 2)
    statistics.view(-1, len(parts)).copy_(torch.cat(parts, 1))


def norm_forward(
    outputs: tuple[Tensor, Tensor | None, Tensor, Tensor | None],
    input: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dims: int,
    eps: float,
    center: bool,
    p: float,
    unit_offset: bool,
    *_dtypes: torch.dtype | None,
    segments: int = 1,
    relu: bool = False,
) -> None:
    out, total, statistics, copy = outputs
    width = math.prod(input.shape[-dims:])
    if width == 0:
        statistics.zero_()
        return
    rows = input.numel() // width
    tiling = _forward_constants(width, unit_offset, center, segments, relu, statistics.shape[-1])
    slabs = tiling["SLABS"]
    programs = cdiv(rows, tiling["ROWS"]) * slabs
    arguments = (
        *as_rows(input, width), *as_rows(residual, width), dense(input_bias), dense(weight), dense(bias),
        seed, *dropout_levels(p), out, total, copy, rows, eps,
    )  # fmt: skip
    if slabs > 1:
        measured = statistics.new_empty(rows, slabs, statistics.shape[-1])
        norm_forward_kernel(programs, *arguments, measured, PHASE=MEASURE.value, **tiling)
        _merge_slabs(measured, width, tiling["BLOCK"], eps, statistics)
    norm_forward_kernel(programs, *arguments, statistics, PHASE=(APPLY if slabs > 1 else WHOLE).value, **tiling)


def norm_backward(
    outputs: tuple[Tensor | None, ...],
    grad_out: Tensor,
    saved: Tensor,
    statistics: Tensor,
    grad_sum: Tensor | None,
    grad_copy: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dims: int,
    center: bool,
    p: float,
    saved_is_output: bool,
    unit_offset: bool,
    *_dtypes: torch.dtype | None,
    segments: int = 1,
    relu: bool = False,
) -> None:
    grad_input, grad_input_bias, grad_residual, grad_weight, grad_bias = outputs
    width = math.prod(saved.shape[-dims:])
    if width == 0:
        return
    rows = saved.numel() // width
    streamed = grad_out.itemsize + saved.itemsize + (0 if grad_sum is None else grad_sum.itemsize)
    streamed += 0 if grad_copy is None else grad_copy.itemsize
    tiling, resident = _backward_plan(width, streamed)
    slabs = tiling["SLABS"]
    room = max(multiprocessors(saved.device) * resident // (slabs * segments), 1)
    teams = min(cdiv(rows, tiling["ROWS"] * segments), room)
    workers = teams * segments
    sums = [grad for grad in (grad_input_bias, grad_weight, grad_bias) if grad is not None]
    partials = statistics.new_empty(len(sums), teams, segments * width) if sums else None
    arguments = (
        *as_rows(grad_out, width), *as_rows(grad_sum, width), dense(grad_copy), *as_rows(saved, width),
        statistics.contiguous(), dense(weight), dense(bias), seed, *dropout_levels(p), grad_input, grad_residual,
        partials, rows,
    )  # fmt: skip
    constants = {
        "CENTER": center,
        "SEGMENTS": segments,
        "RELU": relu,
        "PARTS": statistics.shape[-1],
        "FROM_OUTPUT": saved_is_output,
        "UNIT_OFFSET": unit_offset,
        "SUM_INPUT_BIAS": grad_input_bias is not None,
        "SUM_WEIGHT": grad_weight is not None,
        "SUM_BIAS": grad_bias is not None,
        **tiling,
    }
    if slabs > 1:
        measured = statistics.new_empty(rows, slabs, 2)
        norm_backward_kernel(workers * slabs, *arguments, measured, PHASE=MEASURE.value, **constants)
        norm_backward_kernel(workers * slabs, *arguments, measured.sum(1), PHASE=APPLY.value, **constants)
    else:
        norm_backward_kernel(workers, *arguments, None, PHASE=WHOLE.value, **constants)
    if partials is not None:
        sum_partials(op_name(center, statistics.shape[-1]), partials, *sums)
