"""The kernels that choose 2:4 masks, score orders of channels, and transpose a sparse product's result."""

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import load
from torchweld._core.launch import Kernel, cdiv
from torchweld._ops.blocksparse.pruning.reference import patterns


@Kernel
def pruning_forward_mask_kernel(
    blocks: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    PATTERNS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Tries every allowed pattern on each block in registers, and writes the one that drops the least magnitude."""
    block, place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SIZE)[None, :]
    magnitude = tl.abs(load(blocks + block * SIZE + place, block < count))
    least, best = tl.full((ROWS, 1), float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.int32) + tl.load(table)
    for index in range(PATTERNS):
        bits = tl.load(table + index)
        # Summing what is dropped, not what is kept, a large weight cannot hide the order of the small ones.
        dropped = tl.sum(tl.where((bits >> place & 1) == 0, magnitude, 0.0), 1)[:, None]
        best, least = tl.where(dropped < least, bits, best), tl.where(dropped < least, dropped, least)
    tl.store(out + block * SIZE + place, best >> place & 1, mask=block < count)


@Kernel
def pruning_forward_score_kernel(
    columns: tl.tensor,
    quads: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    count: tl.int64,
    QUADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The magnitude that 2:4 pruning keeps of each group of four columns.

    Neighbouring groups are drawn from the same few columns, so most loads hit the L1 cache.
    """
    quad = tl.program_id(0).to(tl.int64) * QUADS + tl.arange(0, QUADS)
    starts: tl.tuple = ()
    for index in tl.static_range(4):
        column = tl.load(quads + quad * 4 + index, mask=quad < count, other=0).to(tl.int64)
        starts = starts + (columns + column[:, None] * height,)
    total = tl.zeros((QUADS, BLOCK), tl.float32)
    for first in range(0, height, BLOCK):
        row = first + tl.arange(0, BLOCK)[None, :]
        a, b = load(starts[0] + row, row < height), load(starts[1] + row, row < height)
        c, d = load(starts[2] + row, row < height), load(starts[3] + row, row < height)
        total += tl.maximum(tl.maximum(a + b, c + d), tl.maximum(a, b) + tl.maximum(c, d))
    tl.store(sums + quad, tl.sum(total, 1), mask=quad < count)


def best_patterns(out: Tensor, blocks: Tensor) -> None:
    count, size = blocks.shape
    table = torch.tensor(patterns(size // 4), dtype=torch.int32, device=blocks.device)
    pruning_forward_mask_kernel(
        cdiv(count * size, 2048), blocks.contiguous(), table, out.view(torch.int8), count,
        PATTERNS=len(table), SIZE=size, ROWS=2048 // size,
    )  # fmt: skip


def kept_sums(sums: Tensor, columns: Tensor, quads: Tensor) -> None:
    tensors = columns.contiguous(), quads.contiguous(), sums
    pruning_forward_score_kernel(
        cdiv(len(quads), 64), *tensors, columns.shape[1], len(quads), QUADS=64, BLOCK=32, num_warps=8
    )


@Kernel
def sparse_linear_forward_transpose_kernel(
    matrix: tl.tensor, out: tl.tensor, eighths: tl.int64, columns: tl.int64, ROWS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Turns a tile in shared memory, so that both its read and its write are wide. Torch's copy has only one so."""
    tiles: tl.constexpr = (ROWS + TILE - 1) // TILE
    row = (tl.program_id(0) % tiles).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = (tl.program_id(0) // tiles).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    values = tl.load(matrix + row * (8 * eighths) + column, mask=(row < ROWS) & (column < 8 * eighths))
    tl.store(out + column * ROWS + row, values, mask=(row < ROWS) & (column < columns))


def transposed(out: Tensor, matrix: Tensor, columns: int) -> None:
    """The matrix's rows are a multiple of 8 long."""
    (rows, stride), tile = matrix.shape, 64
    programs = cdiv(rows, tile) * cdiv(columns, tile)
    sparse_linear_forward_transpose_kernel(programs, matrix, out, stride // 8, columns, ROWS=rows, TILE=tile)
