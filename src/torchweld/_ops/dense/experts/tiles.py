"""The grouped products' tiles, and the form in which each operand reaches a kernel."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from torchweld._core.cards import Card, card_of
from torchweld._core.launch import next_power_of_2
from torchweld._core.precision import dot_precision
from torchweld._ops.dense.experts.operators import TILE_ROWS, has_large_tiles

# Where a gradient's terms all agree, a fast sum of FP8 products comes out 1% short at 2048 terms, and 6% at 8192.
_LONGEST_FAST_SUM = 4096


class Tile(NamedTuple):
    """
    Attributes:
        columns: The tile is `TILE_ROWS` high and this wide.
        step: How much of the sum one turn of the loop does.
        parts: The tile is finished and stored in this many parts.
        described: The operands move by the copy engine, and each multiprocessor runs one program over many tiles.
        promotes: The tensor cores sum FP8 products with few bits. Each step's sum is then added to the total in fp32.
    """

    columns: int
    step: int
    warps: int
    stages: int
    parts: int = 1
    described: bool = False
    promotes: bool = False

    def constants(self, operand: Tensor) -> dict[str, Any]:
        return {
            "PRECISION": dot_precision() if operand.itemsize == 4 else "promoted" if self.promotes else "ieee",
            "ROWS": TILE_ROWS,
            "COLUMNS": self.columns,
            "STEP": self.step,
            "PARTS": self.parts,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }

    def programs(self, tiles: int, operand: Tensor) -> int:
        return min(tiles, card_of(operand.device).multiprocessors) if self.described else tiles

    def rows(self, matrix: Tensor | None, height: int, width: int) -> Any:
        """Sorted rows, to be moved in blocks of this size."""
        if not self.described or matrix is None:
            return matrix
        if len(matrix) == 1:  # Torch lets a dimension of size 1 have any stride.
            matrix = matrix.as_strided(matrix.shape, (matrix.shape[1], 1))
        return create_ragged_descriptor(matrix, [height, width])

    def matrices(self, stack: Tensor, *block: int) -> Any:
        """Matrices, to be moved in blocks of this size. Without the copy engine, they must be contiguous."""
        if not self.described:
            return stack
        shape = list(stack.shape)
        strides = [stride if size > 1 else 16 for size, stride in zip(shape, stack.stride(), strict=True)]
        return TensorDescriptor(stack, shape, strides, list(block))

    def weight(self, weight: Tensor, transposed: bool, paired: bool = False) -> Any:
        """As `load_weight` reads it."""
        if transposed:
            return weight if paired else self.matrices(weight.transpose(1, 2), 1, self.step, self.columns)
        if paired:
            return self.matrices(weight.unflatten(1, (2, -1)), 1, 2, self.columns // 2, self.step)
        return self.matrices(weight, 1, self.columns // (2 if self.promotes else 1), self.step)


@functools.cache
def _tile(card: Card, itemsize: int, aligned: bool, width: int, parts: int) -> Tile:
    if itemsize == 4:
        return Tile(64, 16, 8, 3)
    if aligned and has_large_tiles(card) and width > 128:
        return Tile(256, 64, 8, 4, parts, described=True)
    return Tile(min(max(next_power_of_2(width), 32), 128), 64 if aligned else 32, 8, 3, min(parts, 2))


def choose_tile(width: int, parts: int, *operands: Tensor, terms: float = 0) -> Tile:
    """For a product with this many columns. The copy engine needs every row to start on a 16-byte boundary.

    Args:
        terms: For a gradient, the most products that one of its sums may have.
    """
    if (first := operands[0]).itemsize == 1:
        return Tile(256, TILE_ROWS, 8, 4, parts, described=True, promotes=terms > _LONGEST_FAST_SUM)
    aligned = all(one.data_ptr() % 16 == 0 and one.shape[-1] % 8 == 0 for one in operands)
    return _tile(card_of(first.device), first.itemsize, aligned, width, parts)
