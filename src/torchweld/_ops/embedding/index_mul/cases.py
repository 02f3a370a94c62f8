"""Cases of `index_mul_2d`."""

from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.embedding.index_mul import api


def _inputs(make: Maker, count: int, rows: int, width: int) -> Inputs:
    return {"table": make(rows, width), "factors": make(count, width), "index": make.integers(rows, count)}


def _plain(drop: Drop, table: Tensor, factors: Tensor, index: Tensor) -> Tensor:
    return table[index] * factors


CASES = [Case("index_mul_2d", _inputs, api.index_mul_2d, _plain, [(20, 7, 64), (33, 40, 301)], double_backward=True)]
