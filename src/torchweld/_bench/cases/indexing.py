"""`index_mul_2d`."""

from torch import Tensor

from torchweld import functional
from torchweld._bench.benchmark import op_benchmark
from torchweld._bench.case import Case, Drop, Inputs, Maker


def _inputs(make: Maker, count: int, rows: int, width: int) -> Inputs:
    return {"table": make(rows, width), "factors": make(count, width), "index": make.integers(rows, count)}


def _plain(drop: Drop, table: Tensor, factors: Tensor, index: Tensor) -> Tensor:
    return table[index] * factors


CASES = [
    Case("index_mul_2d", _inputs, functional.index_mul_2d, _plain, [(20, 7, 64), (33, 40, 301)], double_backward=True)
]
BENCHMARKS = [
    op_benchmark(
        "index-mul", "2000000 of 100000 rows of 64, times factors", CASES[0], (2_000_000, 100_000, 64), {},
        bytes=10 * 2_000_000 * 64,
    )
]  # fmt: skip
