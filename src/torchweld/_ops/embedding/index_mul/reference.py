"""`index_mul_2d` in plain torch."""

import torch
from torch import Tensor

from torchweld._core.precision import upcast


def index_mul(table: Tensor, factors: Tensor, index: Tensor) -> Tensor:
    return (upcast(table).index_select(0, index) * factors).to(torch.promote_types(table.dtype, factors.dtype))
