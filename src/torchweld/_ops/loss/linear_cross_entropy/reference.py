"""The fused output layer and loss in plain torch, and the chunks that both backends work in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchweld._ops.loss.cross_entropy.reference import cross_entropy

LOGIT_BYTES = 400 * 2**20


def padded_classes(classes: int) -> int:
    """A multiple of 8, without which cuBLAS is far slower."""
    return (classes + 7) // 8 * 8


def chunk_rows(rows: int, classes: int, itemsize: int, sum_bytes: int = 0) -> int:
    """As many rows as fit in `LOGIT_BYTES`, in a multiple that suits the matrix products.

    Each chunk reads and writes the weight gradient's sums, so it may grow to their size while the two stay small.
    """
    budget = max(LOGIT_BYTES, min(sum_bytes, 6 * LOGIT_BYTES - sum_bytes))
    fitting = max(budget // (classes * itemsize), 1)
    return max(min(rows, fitting // 256 * 256 or fitting), 1)


def _losses(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, *options: Any) -> Tensor:
    return cross_entropy(F.linear(input, linear_weight, linear_bias)[..., None], target[:, None], *options)[0][:, 0]


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, target: Tensor, dtype: torch.dtype, *options: Any
) -> Tensor:
    """Each row's loss. `options` are those of `cross_entropy`, from the class weights on."""
    rows = chunk_rows(len(input), len(linear_weight), 16)  # The reference holds several fp32 copies of the logits.

    def losses(input: Tensor, target: Tensor) -> Tensor:
        bias = None if linear_bias is None else linear_bias.to(dtype)
        return _losses(input.to(dtype), linear_weight.to(dtype), bias, target, *options)

    if len(input) <= rows:
        return losses(input, target)
    chunks = zip(input.split(rows), target.split(rows), strict=True)
    return torch.cat([checkpoint(losses, *chunk, use_reentrant=False) for chunk in chunks])
