"""What is particular to `index_mul_2d`."""

import pytest
import torch
from support import DEVICE, HALF, maker, randn

from torchweld._bench.accuracy import check_case
from torchweld._bench.cases import CASES
from torchweld.functional import index_mul_2d


def test_a_row_taken_many_times_sums_in_fp32(backend):
    table, index = randn(2, 8, dtype=HALF, grad=True), torch.zeros(6000, dtype=torch.int32, device=DEVICE)
    index_mul_2d(table, torch.ones(6000, 8, dtype=HALF, device=DEVICE), index).sum().backward()
    torch.testing.assert_close(table.grad[:, 0], table.new_tensor([6000, 0]), rtol=0, atol=0)


def test_mixed_dtypes_promote(backend):
    table, factors, index = randn(3, 5, dtype=HALF), randn(4, 5), torch.tensor([2, 0, 2, 1], device=DEVICE)
    torch.testing.assert_close(index_mul_2d(table, factors, index), table[index] * factors)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
@pytest.mark.parametrize("row", [-1, 3])
def test_an_index_outside_the_table_is_reported(row, backend):
    with pytest.raises(IndexError, match="out of"):
        index_mul_2d(randn(3, 5), randn(1, 5), torch.tensor([row]))


@pytest.mark.kernels
def test_a_table_larger_than_the_cache_is_taken_in_ranges(monkeypatch):
    monkeypatch.setattr("torchweld._ops.embedding.index_mul.kernels._CACHED_BYTES", 200)
    case = CASES["index_mul_2d"]
    check_case(case, case.inputs(maker(), 50, 7, 8))
