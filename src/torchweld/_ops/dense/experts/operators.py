"""The experts' operators.

A product in FP8 takes its result's dtype, and as `factors` each operand's scales: one for each row, or one for all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._core.cards import KIB, Card
from torchweld._core.library import allocate_like, operator

TILE_ROWS = 128


def has_large_tiles(card: Card) -> bool:
    """They were tuned on Hopper's copy engine and shared memory. FP8 has no others."""
    return card.capability == 90 and card.shared_memory >= 227 * KIB and not card.is_rocm


@operator()
def sort_by_expert(experts: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each choice's row, or -1; each row's token and its routing weight; and where each expert's rows end."""
    rows, tokens, offsets = (
        experts.new_empty(shape, dtype=torch.int32) for shape in (experts.shape, (experts.numel(),), (count,))
    )
    return rows, tokens, weights.new_empty(weights.numel(), dtype=torch.float32), offsets


@operator()
def plan_groups(offsets: Tensor, rows: int, *, padded: bool = False) -> tuple[Tensor, Tensor]:
    """The table of tiles and the table of groups. If `padded`, that one counts each earlier tile's rows as full."""
    groups = offsets.shape[0]
    tiles = offsets.new_empty(1 + 3 * (rows // TILE_ROWS + groups), dtype=torch.int32)
    return tiles, tiles.new_empty(groups, 3)


@operator()
def grouped_product(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiles: Tensor,
    offsets: Tensor | None,
    *,
    name: str,
    factors: Sequence[Tensor] = (),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Rows after the last group are zeros if `offsets` are given, and are otherwise never written."""
    return input.new_empty(input.shape[0], weight.shape[1], dtype=dtype)


@operator()
def grouped_weight_gradient(
    left: Tensor, right: Tensor, groups: Tensor, *, dtype: torch.dtype, name: str, factors: Sequence[Tensor] = ()
) -> Tensor:
    """`leftᵀ @ right` over each group's rows. FP8 operands come by columns, with a `padded` table of groups."""
    return left.new_empty(groups.shape[0], left.shape[1], right.shape[1], dtype=dtype)


@operator()
def grouped_bias_gradient(grad: Tensor, groups: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.new_empty(groups.shape[0], grad.shape[1], dtype=dtype)


@operator()
def routed_gate_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scales: Tensor,
    tiles: Tensor,
    *,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    up_offset: float,
    save: bool,
    factors: Sequence[Tensor] = (),
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gated rows times their routing weights, with `save` the gate's two inputs, and in FP8 those rows' scale."""
    hidden = input.new_empty(tokens.shape[0], weight.shape[1] // 2, dtype=dtype)
    projected = allocate_like(hidden, hidden.dtype if save else None, (2, *hidden.shape))
    return hidden, projected, allocate_like(hidden, torch.float32 if factors else None, ())


@operator()
def routed_gate_backward(
    grad_out: Tensor,
    down_weight: Tensor,
    projected: Tensor,
    rows: Tensor,
    tokens: Tensor,
    scales: Tensor,
    tiles: Tensor,
    *,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    up_offset: float,
    weights_dtype: torch.dtype | None,
    factors: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the first product's result and of the routing weights, and in FP8 the first one's scale."""
    grad = projected.new_empty(projected.shape[1], 2 * projected.shape[2])
    return grad, allocate_like(rows, weights_dtype), allocate_like(grad, torch.float32 if factors else None, ())


@operator()
def combine_rows(values: Tensor, rows: Tensor, *, dtype: torch.dtype, direction: str) -> Tensor:
    """The sum of each token's rows."""
    return values.new_empty(rows.shape[0], values.shape[1], dtype=dtype)


@operator()
def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Each token's values, in each of its rows."""
    return values.new_empty(rows.numel(), values.shape[1])


@operator()
def routed_rows_in_fp8(
    values: Tensor,
    tokens: Tensor | None,
    tiles: Tensor,
    scale: Tensor,
    *,
    dtype: torch.dtype,
    by_rows: bool,
    by_columns: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The sorted rows, or their tokens' values. By columns, each tile of rows is transposed and ends in zeros."""
    shape = tiles.shape[0] // 3, values.shape[1], TILE_ROWS
    return allocate_like(values, dtype if by_rows else None), allocate_like(
        values, dtype if by_columns else None, shape
    )
