"""Tiles and launches the kernels that write FP8."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from torchweld._core.cards import card_of
from torchweld._core.kernels import sum_partials
from torchweld._core.launch import cdiv, dense, multiprocessors, next_power_of_2
from torchweld._core.random import dropout_levels
from torchweld._ops.dense.fp8 import formats, row_kernels, tile_kernels

_Gradient = tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]

_COLUMNS_TILE = {"ROWS": 128, "BLOCK": 64, "num_warps": 4}
_MAXIMUM_TILE = {"ROWS": 32, "BLOCK": 512, "num_warps": 8}
_GRADIENT_TILE = {"ROWS": 64, "BLOCK": 64, "num_warps": 4}
_SAMPLE_TILE = {"ROWS": 8, "BLOCK": 256, "num_warps": 4}
_ACTIVATION_TILE = {"ROWS": 64, "BLOCK": 64, "num_warps": 8}


@functools.cache
def _row_tile(width: int) -> dict[str, int]:
    """Each thread takes eight adjacent values of a piece, which is one load, and about 32 in all."""
    warps = min(max(next_power_of_2(width) // 1024, 2), 8 if width <= 16384 else 16)
    block = min(256 * warps, next_power_of_2(width))
    return {
        "WIDTH": width,
        "ROWS": 256 * warps // block,
        "BLOCK": block,
        "PIECES": cdiv(width, block),
        "num_warps": warps,
    }


def _tiles(rows: int, width: int, tile: dict[str, int]) -> int:
    return cdiv(rows, tile["ROWS"]) * cdiv(width, tile["BLOCK"])


def _few(programs: int, device: torch.device) -> int:
    """For a launch that will usually find nothing to do. Its programs loop over the work if there is any."""
    return min(programs, 8 * multiprocessors(device))


def rounding_target(out: Any) -> Any:
    """Triton's interpreter rounds to FP8 wrongly, and older cards cannot. Given bytes, the kernels round by hand."""
    if out is None or (card_of(out.device).has_fp8 and not triton.knobs.runtime.interpret):
        return out
    return out.view(torch.uint8)


def _stack(parts: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    starts = itertools.accumulate((part.shape[0] for part in parts[:-1]), initial=0)
    return tuple([part.contiguous() for part in parts]), tuple(starts)


def fp8_rows(outputs: tuple[Tensor, Tensor], parts: Sequence[Tensor], stale: Tensor | None = None) -> None:
    out, scales = outputs
    rows, tile = out.shape[0], _row_tile(out.shape[1])
    programs = cdiv(rows, tile["ROWS"])
    programs = programs if stale is None else _few(programs, out.device)
    row_kernels.fp8_cast_forward_kernel(programs, scales, rounding_target(out), *_stack(parts), stale, rows, **tile)


def fp8_scales(scales: Tensor, matrix: Tensor) -> None:
    rows, tile = matrix.shape[0], _row_tile(matrix.shape[1])
    row_kernels.fp8_cast_forward_kernel(cdiv(rows, tile["ROWS"]), scales, None, *_stack([matrix]), None, rows, **tile)


def fp8_activation_rows(
    outputs: tuple[Tensor, Tensor], hidden: Tensor, seed: Tensor | None, activation: str, gated: bool, p: float
) -> None:
    out, scales = outputs
    rows, tile = out.shape[0], _row_tile(out.shape[1])
    row_kernels.fp8_activation_forward_kernel(
        cdiv(rows, tile["ROWS"]), rounding_target(out), scales, hidden.contiguous(), seed, *dropout_levels(p), rows,
        ACTIVATION=activation, GATED=gated, **tile,
    )  # fmt: skip


def fp8_norm_rows(
    outputs: tuple[Tensor, Tensor, Tensor | None, Tensor],
    input: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    center: bool,
    p: float,
    unit_offset: bool,
) -> None:
    out, *others = outputs
    rows, tile = input.shape[0], _row_tile(input.shape[1])
    row_kernels.fp8_norm_forward_kernel(
        cdiv(rows, tile["ROWS"]), rounding_target(out), *others,
        *map(dense, (input, input_bias, residual, weight, bias)), seed, *dropout_levels(p), eps, rows,
        CENTER=center, UNIT_OFFSET=unit_offset, **tile,
    )  # fmt: skip


def fp8_columns(
    out: Tensor,
    parts: Sequence[Tensor],
    scale: Tensor,
    statistics: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    unit_offset: bool = False,
    stale: Tensor | None = None,
) -> None:
    rows, width = sum(part.shape[0] for part in parts), out.shape[0]
    programs = _tiles(rows, width, _COLUMNS_TILE)
    tile_kernels.fp8_columns_kernel(
        programs if stale is None else _few(programs, out.device), rounding_target(out), scale, *_stack(parts), stale,
        *map(dense, (statistics, weight, bias)), width, rows, UNIT_OFFSET=unit_offset, **_COLUMNS_TILE,
    )  # fmt: skip


def fp8_refresh(
    _outputs: None,
    weights: Sequence[Tensor],
    by_rows: Tensor,
    scales: Tensor,
    by_columns: Tensor,
    scale: Tensor,
    checksums: Tensor,
) -> None:
    (weights, starts), stale = _stack(weights), scales.new_zeros(size=(), dtype=torch.int32)
    rows, tile = by_rows.shape[0], _row_tile(by_rows.shape[1])
    row_kernels.fp8_weights_forward_checksum_kernel(
        cdiv(rows, tile["ROWS"]), checksums, stale, weights, starts, rows, **tile
    )
    fp8_rows((by_rows, scales), weights, stale)
    torch.amax(scales, 0, out=scale)
    fp8_columns(by_columns, weights, scale, stale=stale)


def _gradient_targets(outputs: _Gradient, rows: int, tile: dict[str, int]) -> tuple[Any, ...]:
    by_rows, by_columns, scales, sums = outputs
    partials = None if sums is None else sums.new_empty(1, cdiv(rows, tile["ROWS"]), len(sums))
    return scales.zero_(), rounding_target(by_rows), rounding_target(by_columns), partials


def _finish_sums(partials: Tensor | None, sums: Tensor | None) -> None:
    if partials is not None and sums is not None:
        sum_partials("fp8_bias", partials, sums)


def fp8_gradient(outputs: _Gradient, parts: Sequence[Tensor], *_wanted: bool) -> None:
    rows, widths = parts[0].shape[0], [part.shape[1] for part in parts]
    targets = _gradient_targets(outputs, rows, _GRADIENT_TILE)
    parts = [part if part.stride(1) == 1 else part.contiguous() for part in parts]
    for part, width in zip(parts, widths, strict=True):
        tile_kernels.fp8_cast_backward_maximum_kernel(
            _tiles(rows, width, _MAXIMUM_TILE), targets[0], part, part.stride(0), width, rows, **_MAXIMUM_TILE
        )
    for part, width, start in zip(parts, widths, itertools.accumulate(widths, initial=0), strict=False):
        tile_kernels.fp8_cast_backward_kernel(
            _tiles(rows, width, _GRADIENT_TILE), *targets, part, part.stride(0), width, start, sum(widths), rows,
            **_GRADIENT_TILE,
        )  # fmt: skip
    _finish_sums(targets[3], outputs[3])


def fp8_activation_gradient(
    outputs: tuple[Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None],
    grad_out: Tensor,
    hidden: Tensor,
    seed: Tensor | None,
    result_scale: Tensor | None,
    activation: str,
    p: float,
    *_wanted: bool,
) -> None:
    rows, width = grad_out.shape
    targets, step = _gradient_targets(outputs[:4], rows, _ACTIVATION_TILE), formats.sample_step(hidden.numel())
    sources = grad_out.contiguous(), hidden.contiguous(), seed, *dropout_levels(p), width, rows
    form = {"ACTIVATION": activation, "GATED": hidden.shape[1] > width}
    tile_kernels.fp8_activation_backward_maximum_kernel(
        _tiles(cdiv(rows, step), width, _SAMPLE_TILE), targets[0], *sources, step,
        float(formats.HEADROOM if step > 1 else 1), **form, **_SAMPLE_TILE,
    )  # fmt: skip
    programs, arguments = (
        _tiles(rows, width, _ACTIVATION_TILE),
        (*targets, rounding_target(outputs[4]), result_scale, *sources),
    )
    tile_kernels.fp8_activation_backward_kernel(programs, *arguments, REPAIR=False, **form, **_ACTIVATION_TILE)
    if step > 1:
        tile_kernels.fp8_activation_backward_kernel(
            _few(programs, hidden.device), *arguments, REPAIR=True, **form, **_ACTIVATION_TILE
        )
    _finish_sums(targets[3], outputs[3])
