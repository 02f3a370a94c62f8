"""The sum over all but the last dimension, which is the gradient of a bias."""

import torch
from torch import Tensor

from torchweld._core.library import operator


@operator()
def column_sums(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.new_empty(size=values.shape[-1:], dtype=dtype)
