"""The kernels of the scaled residual sum. They see a tensor as rows as wide as its last dimension."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import drop, load, sum_partials
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.random import dropout_levels
from torchweld._core.tiling import tiling

_STEPS = 8


@triton.jit
def _row_scale(sample_scale: tl.tensor, row: tl.tensor, rows: tl.tensor, sample_rows: tl.tensor) -> tl.tensor:
    # Dividing in 64 bits would take as long as the row's loads.
    if rows <= 2**31 - 1:
        sample = (row.to(tl.uint32) // sample_rows.to(tl.uint32)).to(tl.int64)
    else:
        sample = row // sample_rows
    return load(sample_scale + sample, row < rows)


@Kernel
def scaled_residual_forward_kernel(
    input: tl.tensor,
    residual: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    sample_scale: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    threshold: tl.int64,
    kept_factor: tl.float32,
    factor: tl.float32,
    rows: tl.int64,
    sample_rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`residual + factor * sample_scale * gain * dropout(input + bias)` in one pass, where torch makes up to five."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    start = tl.program_id(0) % blocks * BLOCK
    column = start + tl.arange(0, BLOCK)[None, :]
    offset, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x, skipped = load(input + offset, mask), load(residual + offset, mask)
    if bias is not None:
        x += load(bias + column, column < WIDTH)
    if seed is not None:
        x = drop(x, seed, threshold, kept_factor, row, start, WIDTH)
    if gain is not None:
        x *= load(gain + column, column < WIDTH)
    if sample_scale is not None:
        x *= _row_scale(sample_scale, row, rows, sample_rows)
    tl.store(out + offset, skipped + x * factor, mask=mask)


@Kernel
def scaled_residual_backward_kernel(
    grad_out: tl.tensor,
    input: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    sample_scale: tl.tensor,
    seed: tl.tensor,
    grad_input: tl.tensor,
    partials: tl.tensor,
    threshold: tl.int64,
    kept_factor: tl.float32,
    factor: tl.float32,
    rows: tl.int64,
    sample_rows: tl.int64,
    SUM_BIAS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The input's gradient, and in the same pass the partial sums for the bias and, given `input`, for the gain.

    A program takes `STEPS` tiles, so that writing its partial sums is a small share.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    band, bands = (tl.program_id(0) // blocks).to(tl.int64), tl.num_programs(0) // blocks
    start = tl.program_id(0) % blocks * BLOCK
    column = start + tl.arange(0, BLOCK)[None, :]
    bias_sums, gain_sums = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if gain is not None:
        gains = load(gain + column, column < WIDTH)
    if bias is not None:
        shift = load(bias + column, column < WIDTH)
    for step in tl.range(STEPS, num_stages=STAGES):
        row = (band * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        offset, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        grad = load(grad_out + offset, mask) * factor
        if sample_scale is not None:
            grad *= _row_scale(sample_scale, row, rows, sample_rows)
        if seed is not None:
            grad = drop(grad, seed, threshold, kept_factor, row, start, WIDTH)
        if input is not None:
            x = load(input + offset, mask)
            if bias is not None:
                x += shift
            gain_sums += grad * x
        if gain is not None:
            grad *= gains
        if grad_input is not None:
            tl.store(grad_input + offset, grad, mask=mask)
        bias_sums += grad
    if SUM_BIAS:
        tl.store(partials + band * WIDTH + column, tl.sum(bias_sums, 0)[None, :], mask=column < WIDTH)
        band += bands
    if input is not None:
        tl.store(partials + band * WIDTH + column, tl.sum(gain_sums, 0)[None, :], mask=column < WIDTH)


def _counts(like: Tensor, sample_scale: Tensor | None) -> tuple[int, int]:
    """The rows, and how many of them share a sample's scale."""
    rows = like.numel() // like.shape[-1]
    return rows, max(rows // max(1 if sample_scale is None else sample_scale.numel(), 1), 1)


def scaled_residual_forward(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    seed: Tensor | None,
    factor: float,
    p: float,
    _dtype: torch.dtype,
) -> None:
    if out.numel() == 0:
        return
    width, (rows, sample_rows) = out.shape[-1], _counts(out, sample_scale)
    tile = tiling(width, 1024, 2048, 8)
    scaled_residual_forward_kernel(
        cdiv(rows, tile["ROWS"]) * cdiv(width, tile["BLOCK"]), input.contiguous(), residual.contiguous(), dense(bias),
        dense(gain), dense(sample_scale), seed, out, *dropout_levels(p), factor, rows, sample_rows, **tile,
    )  # fmt: skip


def scaled_residual_backward(
    outputs: tuple[Tensor | None, Tensor | None, Tensor | None],
    grad_out: Tensor,
    input: Tensor | None,
    bias: Tensor | None,
    gain: Tensor | None,
    sample_scale: Tensor | None,
    seed: Tensor | None,
    factor: float,
    p: float,
    *_dtypes: torch.dtype | None,
) -> None:
    grad_input, grad_bias, grad_gain = outputs
    if (width := grad_out.shape[-1]) == 0:
        return
    (rows, sample_rows), tile = _counts(grad_out, sample_scale), tiling(width, 128, 2048, 8)
    bands = cdiv(rows, tile["ROWS"] * _STEPS)
    sums = [grad for grad in (grad_bias, grad_gain) if grad is not None]
    partials = grad_out.new_empty(len(sums), bands, width, dtype=torch.float32) if sums else None
    scaled_residual_backward_kernel(
        bands * cdiv(width, tile["BLOCK"]), grad_out.contiguous(), None if grad_gain is None else dense(input),
        dense(bias), dense(gain), dense(sample_scale), seed, grad_input, partials, *dropout_levels(p), factor, rows,
        sample_rows, SUM_BIAS=grad_bias is not None, STEPS=_STEPS, STAGES=3, **tile,
    )  # fmt: skip
    if partials is not None:
        sum_partials("scaled_residual", partials, *sums)
