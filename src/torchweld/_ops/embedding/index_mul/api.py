"""`index_mul_2d`: checks and function."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float, check_integers, check_operand
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._core.precision import cast
from torchweld._ops.embedding.index_mul import reference
from torchweld._ops.embedding.index_mul.autograd import Gather


@recorded_as(reference.index_mul)
def index_mul_2d(table: Tensor, factors: Tensor, index: Tensor) -> Tensor:
    """`table[index] * factors`, which keeps no copy of the gathered rows. It has derivatives of every order.

    Args:
        table: `[rows, width]`.
        factors: `[count, width]`.
        index: `count` rows of the table, as int32 or int64.
    """
    for name, matrix in (("table", table), ("factors", factors)):
        check_float(name, matrix)
        if matrix.dim() != 2:
            raise ValueError(f"{name} must have 2 dimensions, got shape {tuple(matrix.shape)}")
    check_operand("factors", factors, (factors.shape[0], table.shape[1]), table)
    check_integers("index", index, (factors.shape[0],), table.device)
    dtype = torch.promote_types(table.dtype, factors.dtype)
    if dtype == torch.float64 or not use_kernels(table):
        return reference.index_mul(table, factors, index)
    return Gather.apply(*distinct(cast(table, dtype), cast(factors, dtype)), index)
