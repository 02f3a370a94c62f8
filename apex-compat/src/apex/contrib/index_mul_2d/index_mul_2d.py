"""`index_mul_2d`."""

from torch import Tensor

from torchweld import functional


def index_mul_2d(in1: Tensor, in2: Tensor, idx1: Tensor) -> Tensor:
    """`in1[idx1] * in2`, with derivatives of every order."""
    return functional.index_mul_2d(in1, in2, idx1)
