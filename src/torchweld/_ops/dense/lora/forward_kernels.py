"""The adapters' forward: `shrink` multiplies by the A's, and `expand` by the B's."""

import triton.language as tl

from torchweld._core.kernels import keep_mask
from torchweld._core.launch import Kernel
from torchweld._ops.dense.lora.tiles import a_tile, b_tile, hidden_at, pick, thin_dot, tile_of


@Kernel
def lora_forward_shrink_kernel(
    hidden: tl.tensor,
    input: tl.tensor,
    stride: tl.tensor,
    a: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`dropout(input) @ Aᵀ` for every adapter. Adjacent programs take the same rows, so DRAM is read once."""
    which = tl.program_id(0) % len(a)
    row = (tl.program_id(0) // len(a)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    own, acc = pick(a, which), tl.zeros((ROWS, RANKS), tl.float32)
    for first in tl.range(0, WIDTH, COLUMNS, num_stages=STAGES):
        column = first + tl.arange(0, COLUMNS)
        x = tl.load(input + row * stride + column[None, :], mask=(row < rows) & (column[None, :] < WIDTH), other=0.0)
        if seed is not None:
            x = tl.where(keep_mask(seed, threshold, which * rows + row, first, WIDTH, COLUMNS), x, tl.zeros_like(x))
        acc = thin_dot(x, tl.trans(a_tile(own, column, WIDTH, RANK, RANKS)), acc, hidden.dtype.element_ty, PRECISION)
    tl.store(hidden_at(hidden, which, row, rows, RANKS), acc * factor, mask=row < rows)


@Kernel
def lora_forward_expand_kernel(
    hidden: tl.tensor,
    results: tl.tensor,
    b: tl.tensor,
    widths: tl.tensor,
    scales: tl.tensor,
    rows: tl.int64,
    TILES: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`result += scale * hidden @ Bᵀ` for every adapter, in place, with one rounding."""
    which, first = tile_of(widths, tl.program_id(0) % TILES, COLUMNS)
    row = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column, width = first + tl.arange(0, COLUMNS), pick(widths, which)
    at, mask = pick(results, which) + row * width + column[None, :], (row < rows) & (column[None, :] < width)
    base = tl.load(at, mask=mask, other=0.0)
    h = tl.load(hidden_at(hidden, which, row, rows, RANKS), mask=row < rows, other=0.0)
    weight = b_tile(pick(b, which), column, width, RANK, RANKS).to(h.dtype)
    tl.store(at, base + tl.dot(h, tl.trans(weight), input_precision=PRECISION) * pick(scales, which), mask=mask)
