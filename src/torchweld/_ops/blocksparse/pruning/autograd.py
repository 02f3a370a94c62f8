"""The operators of pruning. None has a gradient."""

import torch
from torch import Tensor

from torchweld._core.library import operator


@operator()
def best_patterns(blocks: Tensor) -> Tensor:
    return blocks.new_empty(blocks.shape, dtype=torch.bool)


@operator()
def kept_sums(columns: Tensor, quads: Tensor) -> Tensor:
    return columns.new_empty(quads.shape[0])


@operator()
def transposed(matrix: Tensor, columns: int) -> Tensor:
    return matrix.new_empty(columns, matrix.shape[0])
