"""The grouped products' tiles, and the form in which each operand reaches a kernel."""

import functools
from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from torchweld._core.cards import KIB, Card, card_of
from torchweld._core.launch import next_power_of_2
from torchweld._core.precision import dot_precision
from torchweld._ops.dense.experts.autograd import TILE_ROWS


class Tile(NamedTuple):
    """
    Attributes:
        columns: The tile is `TILE_ROWS` high and this wide.
        step: How much of the sum one turn of the loop does.
        parts: The tile is finished and stored in this many parts.
        described: The operands move by the copy engine, and each multiprocessor runs one program over many tiles.
    """

    columns: int
    step: int
    warps: int
    stages: int
    parts: int = 1
    described: bool = False

    def constants(self, operand: Tensor) -> dict[str, Any]:
        return {
            "PRECISION": dot_precision() if operand.itemsize == 4 else "ieee",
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
        """Contiguous matrices, to be moved in blocks of this size."""
        _, height, width = shape = list(stack.shape)
        return TensorDescriptor(stack, shape, [height * width, width, 1], list(block)) if self.described else stack

    def weight(self, weight: Tensor, transposed: bool, paired: bool = False) -> Any:
        """As `load_weight` reads it."""
        if transposed:
            return weight if paired else self.matrices(weight.transpose(1, 2), 1, self.step, self.columns)
        if paired:
            return self.matrices(weight.view(2 * len(weight), -1, weight.shape[2]), 2, self.columns // 2, self.step)
        return self.matrices(weight, 1, self.columns, self.step)


@functools.cache
def _tile(card: Card, itemsize: int, aligned: bool, width: int, parts: int) -> Tile:
    if itemsize == 4:
        return Tile(64, 16, 8, 3)
    if aligned and card.capability == 90 and card.shared_memory >= 227 * KIB and not card.is_rocm and width > 128:
        return Tile(256, 64, 8, 4, parts, described=True)
    return Tile(min(max(next_power_of_2(width), 32), 128), 64 if aligned else 32, 8, 3, min(parts, 2))


def choose_tile(width: int, parts: int, *operands: Tensor) -> Tile:
    """For a product with this many columns. The copy engine needs every row to start on a 16-byte boundary."""
    aligned = all(one.data_ptr() % 16 == 0 and one.shape[-1] % 8 == 0 for one in operands)
    return _tile(card_of(operands[0].device), operands[0].itemsize, aligned, width, parts)
