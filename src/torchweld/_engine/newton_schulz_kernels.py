"""Muon's kernels on a batch of matrices: normalizing them, and products whose result is symmetric."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from torchweld._core.launch import Kernel, cdiv, multiprocessors
from torchweld._engine.rounding_kernels import nearest

_NORM_BLOCK, _MOST_SLABS = 8192, 256
_BLOCK, _DEPTH = 128, 64


@Kernel
def muon_step_squares_kernel(
    matrices: tl.tensor, partials: tl.tensor, size: tl.tensor, slabs: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Sums the squares of every `slabs`th block of a matrix. The order does not depend on the rest of the batch."""
    source, total = matrices + tl.program_id(0) // slabs * size, tl.zeros((BLOCK,), tl.float32)
    for first in range(tl.program_id(0) % slabs * BLOCK, size, slabs * BLOCK):
        element = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        x = tl.load(source + element, mask=element < size, other=0.0).to(tl.float32)
        total += x * x
    tl.store(partials + tl.program_id(0), tl.sum(total, 0))


@Kernel
def muon_step_normalize_kernel(
    out: tl.tensor,
    matrices: tl.tensor,
    partials: tl.tensor,
    size: tl.tensor,
    slabs: tl.int64,
    blocks: tl.int64,
    eps: tl.tensor,
    SLABS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Divides a block by its matrix's norm, which each program finishes for itself, and changes its dtype."""
    matrix, slab = tl.program_id(0) // blocks, tl.arange(0, SLABS)
    element = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(matrices + matrix * size + element, mask=element < size).to(tl.float32)
    norm = tl.sqrt(tl.sum(tl.load(partials + matrix * slabs + slab, mask=slab < slabs, other=0.0), 0))
    scaled = x * (1 / tl.maximum(norm, eps, tl.PropagateNan.ALL))
    tl.store(out + matrix * size + element, nearest(scaled, out.dtype.element_ty), mask=element < size)


def normalize(out: Tensor, matrices: Tensor, eps: float) -> None:
    count, size = len(matrices), matrices.shape[1] * matrices.shape[2]
    blocks = cdiv(size, _NORM_BLOCK)
    slabs = min(blocks, _MOST_SLABS)
    partials = matrices.new_empty(count, slabs, dtype=torch.float32)
    muon_step_squares_kernel(count * slabs, matrices, partials, size, slabs, BLOCK=_NORM_BLOCK, num_warps=8)
    muon_step_normalize_kernel(
        count * blocks, out, matrices, partials, size, slabs, blocks, eps,
        SLABS=_MOST_SLABS, BLOCK=_NORM_BLOCK, num_warps=8,
    )  # fmt: skip


@triton.jit
def _load_rows(
    operand: tl.tensor, matrix: tl.tensor, row: tl.tensor, first: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        tile = operand.load([matrix, first, row])
        rows = tl.reshape(tile, (tile.shape[1], tile.shape[2])).T
    else:
        tile = operand.load([matrix, row, first])
        rows = tl.reshape(tile, (tile.shape[1], tile.shape[2]))
    return rows


@triton.jit
def _store_mirrored(
    out: tl.tensor,
    addend: tl.tensor,
    polynomial: tl.tuple,
    square: tl.tensor,
    place: tl.tuple,
    count: tl.tensor,
) -> None:
    """A store that is not wanted goes past the last matrix and is dropped, since a branch would stop prefetching."""
    matrix, row, column = place
    size: tl.constexpr = square.shape[0]
    if addend is not None:
        square = polynomial[2] * square + polynomial[1] * _load_rows(addend, matrix, row, column, False).to(tl.float32)
        on_diagonal = row + tl.arange(0, size)[:, None] == column + tl.arange(0, size)[None, :]
        square = tl.where(on_diagonal, square + polynomial[0], square)
    rounded = square.to(tl.float16)
    out.store([tl.where(column <= row, matrix, count), row, column], tl.reshape(rounded, (1, size, size)))
    out.store([tl.where(column < row, matrix, count), column, row], tl.reshape(rounded.T, (1, size, size)))


@Kernel
def muon_step_triangle_kernel(
    _on_device: tl.tensor,
    out: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    polynomial: tl.tensor,
    count: tl.int64,
    tiles: tl.int64,
    length: tl.int64,
    TRANSPOSED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A batch of symmetric `left @ rightᵀ`. Only the lower triangle is computed, and each square of it is stored twice.

    A tile is two squares wide. Each program takes many, and loads the next while it stores the last.
    """
    matrices, per_matrix, steps = count.to(tl.int32), tiles.to(tl.int32), tl.cdiv(length.to(tl.int32), DEPTH)
    for tile in tl.range(tl.program_id(0), matrices * per_matrix, tl.num_programs(0), flatten=True):
        # Band b is two rows of squares with b + 1 tiles in each, so b (b + 1) tiles come before it.
        matrix, index = tile // per_matrix, tile % per_matrix
        band = ((tl.sqrt(4.0 * index + 2.0) - 1.0) * 0.5).to(tl.int32)
        within = index - band * (band + 1)
        row, column = (2 * band + within // (band + 1)) * BLOCK, within % (band + 1) * 2 * BLOCK
        total = tl.zeros((BLOCK, 2 * BLOCK), tl.float32)
        for step in range(steps):
            ours = _load_rows(left, matrix, row, step * DEPTH, TRANSPOSED)
            total = tl.dot(ours, _load_rows(right, matrix, column, step * DEPTH, TRANSPOSED).T, total)
        near, far = tl.split(tl.permute(tl.reshape(total, (BLOCK, 2, BLOCK)), (0, 2, 1)))
        _store_mirrored(out, addend, polynomial, near, (matrix, row, column), matrices)
        _store_mirrored(out, addend, polynomial, far, (matrix, row, column + BLOCK), matrices)


def _described(matrices: Tensor, rows: int, columns: int) -> TensorDescriptor:
    if matrices.stride(2) != 1:
        matrices, rows, columns = matrices.mT, columns, rows
    _, height, width = shape = list(matrices.shape)
    return TensorDescriptor(matrices, shape, [height * width, width, 1], [1, rows, columns])


def symmetric_product(left: Tensor, right: Tensor, polynomial: tuple[float, float, float] | None = None) -> Tensor:
    """`left @ rightᵀ`, or with a polynomial `a + b left + c left @ rightᵀ`. The operands are fp16, laid out alike."""
    count, size, length = left.shape
    out, tiles = left.new_empty(count, size, size), sum(row // 2 + 1 for row in range(cdiv(size, _BLOCK)))
    muon_step_triangle_kernel(
        min(count * tiles, multiprocessors(left.device)), out, _described(out, _BLOCK, _BLOCK),
        _described(left, _BLOCK, _DEPTH), _described(right, 2 * _BLOCK, _DEPTH),
        polynomial and _described(left, _BLOCK, _BLOCK), polynomial, count, tiles, length,
        TRANSPOSED=left.stride(2) != 1, BLOCK=_BLOCK, DEPTH=_DEPTH, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
