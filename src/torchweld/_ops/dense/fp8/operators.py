"""The operators that write FP8. They take matrices, and `reference.py` has a twin of each that layers call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._core.library import allocate_like, operator
from torchweld._ops.dense.fp8.formats import GRADIENTS, VALUES, padded


def _by_rows(like: Tensor, rows: int, width: int) -> tuple[Tensor, Tensor]:
    return like.new_empty(size=(rows, width), dtype=VALUES), like.new_empty(size=(rows,), dtype=torch.float32)


def _gradient(
    like: Tensor, width: int, by_rows: bool, by_columns: bool, sums: bool
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]:
    rows = like.shape[0]
    return (
        allocate_like(like, GRADIENTS if by_rows else None, (rows, width)),
        allocate_like(like, GRADIENTS if by_columns else None, (width, padded(rows))),
        like.new_empty(size=(2,), dtype=torch.float32),
        allocate_like(like, torch.float32 if sums else None, (width,)),
    )


@operator()
def fp8_rows(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The matrices, one below the other, and each row's scale."""
    return _by_rows(parts[0], sum(part.shape[0] for part in parts), parts[0].shape[1])


@operator()
def fp8_scales(matrix: Tensor) -> Tensor:
    """Only the scales of `fp8_rows`."""
    return matrix.new_empty(size=(matrix.shape[0],), dtype=torch.float32)


@operator()
def fp8_activation_rows(
    hidden: Tensor, seed: Tensor | None, activation: str, gated: bool, p: float
) -> tuple[Tensor, Tensor]:
    """`dropout(activation(hidden))`, or if `gated`, the first half's activation times the second half."""
    return _by_rows(hidden, hidden.shape[0], hidden.shape[1] // (2 if gated else 1))


@operator()
def fp8_norm_rows(
    input: Tensor,
    *,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    eps: float,
    center: bool,
    p: float,
    unit_offset: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """The norm and its scales, the sum with the residual if there is one, and each row's mean and rstd."""
    total = allocate_like(input, None if residual is None else torch.promote_types(input.dtype, residual.dtype))
    statistics = input.new_empty(size=(input.shape[0], 2), dtype=torch.float32)
    return *_by_rows(input, input.shape[0], input.shape[1]), total, statistics


@operator()
def fp8_columns(
    parts: Sequence[Tensor],
    scale: Tensor,
    *,
    statistics: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    unit_offset: bool = False,
) -> Tensor:
    """The transpose of the stacked matrices, or given `statistics`, of their norm."""
    return parts[0].new_empty(size=(parts[0].shape[1], padded(sum(part.shape[0] for part in parts))), dtype=VALUES)


@operator()
def fp8_gradient(
    parts: Sequence[Tensor], by_rows: bool, by_columns: bool, sums: bool
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]:
    """The gradients side by side in each layout that is asked for, a tensor that starts with their scale, and sums."""
    return _gradient(parts[0], sum(part.shape[1] for part in parts), by_rows, by_columns, sums)


@operator()
def fp8_activation_gradient(
    grad_out: Tensor,
    hidden: Tensor,
    *,
    seed: Tensor | None,
    result_scale: Tensor | None,
    activation: str,
    p: float,
    by_rows: bool,
    by_columns: bool,
    sums: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    """`fp8_gradient` for `hidden`, and given a scale for it, the activation's result by columns."""
    shape = grad_out.shape[1], padded(grad_out.shape[0])
    result = allocate_like(hidden, None if result_scale is None else VALUES, shape)
    return *_gradient(hidden, hidden.shape[1], by_rows, by_columns, sums), result


@operator(mutates=("by_rows", "scales", "by_columns", "scale", "checksums"))
def fp8_refresh(
    weights: Sequence[Tensor], by_rows: Tensor, scales: Tensor, by_columns: Tensor, scale: Tensor, checksums: Tensor
) -> None:
    """Quantizes the weights again if their checksums have changed, which the GPU decides."""
