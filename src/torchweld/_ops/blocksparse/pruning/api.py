"""Choosing and scoring 2:4 masks on either backend. `torchweld.sparsity` checks the arguments."""

from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._ops.blocksparse.pruning import autograd, reference


def best_patterns(blocks: Tensor) -> Tensor:
    return (autograd if use_kernels(blocks) else reference).best_patterns(blocks)


def kept_sums(columns: Tensor, quads: Tensor) -> Tensor:
    return (autograd if use_kernels(columns) else reference).kept_sums(columns, quads)


def transposed(matrix: Tensor, columns: int) -> Tensor:
    """The first columns of a contiguous matrix, as contiguous rows."""
    return autograd.transposed(matrix, columns) if use_kernels(matrix) else matrix[:, :columns].t().contiguous()
