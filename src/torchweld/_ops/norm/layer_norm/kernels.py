"""The norm kernels.

A program holds whole rows in registers, so each tensor is read once. A row is held as `PIECES` tiles of `BLOCK`
columns, which fits widths such as 768 and 12,288 with no idle lanes. A row too wide for that is cut into slabs, and the
kernel runs twice: first to measure each slab, then to apply the merged result.

With `SEGMENTS`, the weight and the bias have that many rows, which the input's rows take in turn. A row's
statistics are its mean and inverse deviation, and if they have three `PARTS`, what the mean lost in rounding.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import drop, load, row_offset, sum_partials
from torchweld._core.launch import Kernel, as_rows, cdiv, dense, multiprocessors, next_power_of_2
from torchweld._core.random import dropout_levels

_WHOLE, _MEASURE, _APPLY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _sum_rows(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The row sums of two tiles, in one exchange between warps."""
    first, second = tl.split(tl.sum(tl.join(first, second), 1))
    return first[:, None], second[:, None]


@triton.jit
def _load_vector(vector: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Loaded once for each row of the tile, it gets the tile's layout, and needs no trip through shared memory."""
    column = tl.broadcast_to(column, ROWS, column.shape[1])
    return tl.load(vector + column, mask=column < WIDTH, other=0.0)


@Kernel
def _forward(
    input: tl.tensor,
    input_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    input_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    out: tl.tensor,
    total: tl.tensor,
    rows: tl.int64,
    eps: tl.float32,
    statistics: tl.tensor,
    PHASE: tl.constexpr,
    CENTER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RELU: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SLABS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) // SLABS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slab = tl.program_id(0) % SLABS
    start = slab.to(tl.int64) * (BLOCK * PIECES)
    columns = start + tl.arange(0, BLOCK)[None, :]
    live = row < rows

    pieces: tl.tuple = ()
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for piece in tl.static_range(PIECES):
        column = columns + piece * BLOCK
        mask = live & (column < WIDTH)
        x = load(input + row_offset(row, input_stride, WIDTH) + column, mask)
        if residual is not None:
            skipped = load(residual + row_offset(row, residual_stride, WIDTH) + column, mask)
            if input_bias is not None:
                x += _load_vector(input_bias, column, ROWS, WIDTH).to(tl.float32)
            if seed is not None:
                x = drop(x, seed, threshold, factor, row, start + piece * BLOCK, WIDTH)
            x += skipped
            if total is not None:
                # Backward reads the stored sum, so that is what must be normalized.
                x = x.to(total.dtype.element_ty)
                tl.store(total + row * WIDTH + column, x, mask=mask)
                x = x.to(tl.float32)
        pieces = pieces + (x,)
        sums += x

    if PHASE == _APPLY:
        mean = load(statistics + row * PARTS, live)
        scale = load(statistics + row * PARTS + 1, live)
    else:
        count = tl.minimum(WIDTH - start, BLOCK * PIECES).to(tl.float32)
        share = 1.0 / count
        mean = tl.zeros((ROWS, 1), tl.float32)
        if PARTS == 3:  # A product would be fused into the subtractions, which would then miss its rounding.
            mean = tl.div_rn(tl.sum(sums, 1)[:, None], count)
        elif CENTER:
            mean = tl.sum(sums, 1)[:, None] * share
        errors = tl.zeros((ROWS, BLOCK), tl.float32)
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for piece in tl.static_range(PIECES):
            deviation = tl.where(columns + piece * BLOCK < WIDTH, pieces[piece] - mean, 0.0)
            errors += deviation
            squares += deviation * deviation
        if CENTER:
            # The deviations sum to the mean's rounding error. Removing it makes a constant row normalize to zero.
            error, squared = _sum_rows(errors, squares)
            if PARTS == 3 and PHASE == _WHOLE:
                remainder = error * share
                tl.store(statistics + row * PARTS + 2, remainder, mask=live)
            else:
                mean += error * share
            squared = tl.maximum(squared - error * error * share, 0.0, tl.PropagateNan.ALL)
        else:
            squared = tl.sum(squares, 1)[:, None]
        variance = tl.div_rn(squared, count)
        scale = tl.rsqrt(variance + eps)
        if out.dtype.element_ty == tl.float32:
            # The approximate root is off by up to two roundings, which only fp32 would show.
            scale = tl.div_rn(1.0, tl.sqrt_rn(variance + eps))
        tl.store(statistics + (row * SLABS + slab) * PARTS, mean, mask=live)
        tl.store(statistics + (row * SLABS + slab) * PARTS + 1, variance if PHASE == _MEASURE else scale, mask=live)

    if PHASE != _MEASURE:
        for piece in tl.static_range(PIECES):
            column = columns + piece * BLOCK
            y = pieces[piece] - mean
            if PARTS == 3 and PHASE == _WHOLE:
                y -= remainder
            y *= scale
            if weight is not None:
                y *= _load_vector(weight + row % SEGMENTS * WIDTH, column, ROWS, WIDTH).to(tl.float32)
            if bias is not None:
                y += _load_vector(bias + row % SEGMENTS * WIDTH, column, ROWS, WIDTH).to(tl.float32)
            if RELU:
                y = tl.where(y <= 0, 0.0, y)
            tl.store(out + row * WIDTH + column, y, mask=live & (column < WIDTH))


@triton.jit
def _zero_pieces(ROWS: tl.constexpr, BLOCK: tl.constexpr, PIECES: tl.constexpr) -> tuple:
    pieces: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        pieces = pieces + (tl.zeros((ROWS, BLOCK), tl.float32),)
    return pieces


@triton.jit
def _add_pieces(sums: tl.tuple, terms: tl.tuple) -> tuple:
    pieces: tl.tuple = ()
    for piece in tl.static_range(len(sums)):
        pieces = pieces + (sums[piece] + terms[piece],)
    return pieces


@triton.jit
def _store_column_sums(partial: tl.tensor, columns: tl.tensor, sums: tl.tuple, WIDTH: tl.constexpr) -> None:
    for piece in tl.static_range(len(sums)):
        column = columns + piece * columns.shape[1]
        tl.store(partial + column, tl.sum(sums[piece], 0)[None, :], mask=column < WIDTH)


@Kernel
def _backward(
    grad_out: tl.tensor,
    grad_out_stride: tl.tensor,
    grad_sum: tl.tensor,
    grad_sum_stride: tl.tensor,
    saved: tl.tensor,
    saved_stride: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    grad_input: tl.tensor,
    grad_residual: tl.tensor,
    partials: tl.tensor,
    rows: tl.int64,
    projections: tl.tensor,
    PHASE: tl.constexpr,
    CENTER: tl.constexpr,
    SEGMENTS: tl.constexpr,
    RELU: tl.constexpr,
    PARTS: tl.constexpr,
    FROM_OUTPUT: tl.constexpr,
    SUM_INPUT_BIAS: tl.constexpr,
    SUM_WEIGHT: tl.constexpr,
    SUM_BIAS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECES: tl.constexpr,
    SLABS: tl.constexpr,
) -> None:
    """Each worker walks over many rows and keeps the column sums in registers, so they cost no second pass."""
    worker, workers = tl.program_id(0) // SLABS, tl.num_programs(0) // SLABS
    slab = tl.program_id(0) % SLABS
    start = slab.to(tl.int64) * (BLOCK * PIECES)
    columns = start + tl.arange(0, BLOCK)[None, :]

    segment = (worker % SEGMENTS).to(tl.int64)  # A worker keeps to one.

    gains: tl.tuple = ()
    if weight is not None:
        for piece in tl.static_range(PIECES):
            gains = gains + (_load_vector(weight + segment * WIDTH, columns + piece * BLOCK, ROWS, WIDTH),)
    input_bias_sums = _zero_pieces(ROWS, BLOCK, PIECES)
    weight_sums = _zero_pieces(ROWS, BLOCK, PIECES)
    bias_sums = _zero_pieces(ROWS, BLOCK, PIECES)

    for first_row in tl.range((worker - segment) * ROWS + segment, rows, workers * ROWS, num_stages=STAGES):
        row = first_row + tl.arange(0, ROWS)[:, None] * SEGMENTS
        live = row < rows
        mean = load(statistics + row * PARTS, live)
        scale = load(statistics + row * PARTS + 1, live)

        units: tl.tuple = ()
        slopes: tl.tuple = ()
        weight_terms: tl.tuple = ()
        bias_terms: tl.tuple = ()
        along_ones = tl.zeros((ROWS, BLOCK), tl.float32)
        along_unit = tl.zeros((ROWS, BLOCK), tl.float32)
        for piece in tl.static_range(PIECES):
            column = columns + piece * BLOCK
            mask = live & (column < WIDTH)
            unit = load(saved + row_offset(row, saved_stride, WIDTH) + column, mask)
            slope = load(grad_out + row_offset(row, grad_out_stride, WIDTH) + column, mask)
            if FROM_OUTPUT:
                if bias is not None:
                    unit -= _load_vector(bias, column, ROWS, WIDTH).to(tl.float32)
                if weight is not None:
                    gain = gains[piece].to(tl.float32)
                    unit = tl.where(tl.abs(gain) > 1e-30, unit / gain, 0.0)
            elif PARTS == 3:
                unit = (unit - mean - load(statistics + row * PARTS + 2, live)) * scale
            elif CENTER:
                unit = (unit - mean) * scale
            else:
                unit *= scale
            if RELU:
                y = unit
                if weight is not None:
                    y *= gains[piece].to(tl.float32)
                if bias is not None:
                    y += _load_vector(bias + segment * WIDTH, column, ROWS, WIDTH).to(tl.float32)
                slope = tl.where(y <= 0, 0.0, slope)
            weight_terms = weight_terms + (slope * unit,)
            bias_terms = bias_terms + (slope,)
            if weight is not None:
                slope *= gains[piece].to(tl.float32)
            units = units + (unit,)
            slopes = slopes + (slope,)
            along_ones += slope
            along_unit += slope * unit
        weight_sums = _add_pieces(weight_sums, weight_terms)
        bias_sums = _add_pieces(bias_sums, bias_terms)

        if PHASE == _APPLY:
            shift, tilt = load(projections + row * 2, live), load(projections + row * 2 + 1, live)
        elif CENTER:
            shift, tilt = _sum_rows(along_ones, along_unit)
        else:
            shift, tilt = tl.zeros((ROWS, 1), tl.float32), tl.sum(along_unit, 1)[:, None]

        if PHASE == _MEASURE:
            tl.store(projections + (row * SLABS + slab) * 2, shift, mask=live)
            tl.store(projections + (row * SLABS + slab) * 2 + 1, tilt, mask=live)
        else:
            shift *= 1.0 / WIDTH
            tilt *= 1.0 / WIDTH
            input_bias_terms: tl.tuple = ()
            for piece in tl.static_range(PIECES):
                column = columns + piece * BLOCK
                mask = live & (column < WIDTH)
                grad = (slopes[piece] - shift - units[piece] * tilt) * scale
                if grad_sum is not None:
                    grad += load(grad_sum + row_offset(row, grad_sum_stride, WIDTH) + column, mask)
                if grad_residual is not None:
                    tl.store(grad_residual + row * WIDTH + column, grad, mask=mask)
                if seed is not None:
                    grad = drop(grad, seed, threshold, factor, row, start + piece * BLOCK, WIDTH)
                if grad_input is not None:
                    tl.store(grad_input + row * WIDTH + column, grad, mask=mask)
                input_bias_terms = input_bias_terms + (grad,)
            input_bias_sums = _add_pieces(input_bias_sums, input_bias_terms)

    if PHASE != _MEASURE:
        plane = worker.to(tl.int64)
        if SUM_INPUT_BIAS:
            _store_column_sums(partials + plane * WIDTH, columns, input_bias_sums, WIDTH)
            plane += workers
        if SUM_WEIGHT:
            _store_column_sums(partials + plane * WIDTH, columns, weight_sums, WIDTH)
            plane += workers
        if SUM_BIAS:
            _store_column_sums(partials + plane * WIDTH, columns, bias_sums, WIDTH)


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
def _forward_constants(width: int, center: bool, segments: int, relu: bool, parts: int) -> dict[str, int]:
    warps = min(max(next_power_of_2(width) // 1024, 2), 8 if width <= 16384 else 16)
    tiling = _tiling(width, widest=32768, per_thread=32, warps=warps)
    return {"CENTER": center, "SEGMENTS": segments, "RELU": relu, "PARTS": parts, **tiling._asdict()}


@functools.cache
def _backward_plan(width: int, bytes_per_element: int) -> tuple[dict[str, int], int]:
    """The kernel's constants, and how many workers share a multiprocessor: eight warps' worth, since they prefetch."""
    per_thread = 32 if bytes_per_element <= 4 else 16
    tiling = _tiling(width, widest=12288, per_thread=per_thread, warps=4 if width <= 2048 else 8)
    resident = 8 // tiling.num_warps
    # Rows are prefetched through shared memory, of which every supported card has 96 KiB.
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
    outputs: tuple[Tensor, Tensor | None, Tensor],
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
    *_dtypes: torch.dtype | None,
    segments: int = 1,
    relu: bool = False,
) -> None:
    out, total, statistics = outputs
    width = math.prod(input.shape[-dims:])
    if width == 0:
        statistics.zero_()
        return
    rows = input.numel() // width
    tiling = _forward_constants(width, center, segments, relu, statistics.shape[-1])
    slabs = tiling["SLABS"]
    programs = cdiv(rows, tiling["ROWS"]) * slabs
    arguments = (
        *as_rows(input, width), *as_rows(residual, width), dense(input_bias), dense(weight), dense(bias),
        seed, *dropout_levels(p), out, total, rows, eps,
    )  # fmt: skip
    if slabs > 1:
        measured = statistics.new_empty(rows, slabs, statistics.shape[-1])
        _forward(programs, *arguments, measured, PHASE=_MEASURE.value, **tiling)
        _merge_slabs(measured, width, tiling["BLOCK"], eps, statistics)
    _forward(programs, *arguments, statistics, PHASE=(_APPLY if slabs > 1 else _WHOLE).value, **tiling)


def norm_backward(
    outputs: tuple[Tensor | None, ...],
    grad_out: Tensor,
    grad_sum: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dims: int,
    center: bool,
    p: float,
    saved_is_output: bool,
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
    tiling, resident = _backward_plan(width, streamed)
    slabs = tiling["SLABS"]
    room = max(multiprocessors(saved.device) * resident // (slabs * segments), 1)
    teams = min(cdiv(rows, tiling["ROWS"] * segments), room)
    workers = teams * segments
    sums = [grad for grad in (grad_input_bias, grad_weight, grad_bias) if grad is not None]
    partials = statistics.new_empty(len(sums), teams, segments * width) if sums else None
    arguments = (
        *as_rows(grad_out, width), *as_rows(grad_sum, width), *as_rows(saved, width), statistics.contiguous(),
        dense(weight), dense(bias), seed, *dropout_levels(p), grad_input, grad_residual, partials, rows,
    )  # fmt: skip
    constants = {
        "CENTER": center,
        "SEGMENTS": segments,
        "RELU": relu,
        "PARTS": statistics.shape[-1],
        "FROM_OUTPUT": saved_is_output,
        "SUM_INPUT_BIAS": grad_input_bias is not None,
        "SUM_WEIGHT": grad_weight is not None,
        "SUM_BIAS": grad_bias is not None,
        **tiling,
    }
    if slabs > 1:
        measured = statistics.new_empty(rows, slabs, 2)
        _backward(workers * slabs, *arguments, measured, PHASE=_MEASURE.value, **constants)
        _backward(workers * slabs, *arguments, measured.sum(1), PHASE=_APPLY.value, **constants)
    else:
        _backward(workers, *arguments, None, PHASE=_WHOLE.value, **constants)
    if partials is not None:
        sum_partials(partials, *sums)
