"""The launchers of the experts' operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense, multiprocessors, next_power_of_2
from torchweld._ops.dense.experts import fp8_kernels
from torchweld._ops.dense.experts import product_kernels as products
from torchweld._ops.dense.experts import routing_kernels as routing
from torchweld._ops.dense.experts.operators import TILE_ROWS
from torchweld._ops.dense.experts.tiles import choose_tile
from torchweld._ops.dense.fp8.formats import GRADIENTS, LARGEST
from torchweld._ops.dense.fp8.kernels import rounding_target

_CHUNK = 128
_CAST_COLUMNS = 64


def sort_by_expert(outputs: tuple[Tensor, ...], experts: Tensor, weights: Tensor, count: int) -> None:
    if (slots := experts.numel()) == 0:
        outputs[3].zero_()
        return
    chunks, experts, sizes = cdiv(slots, _CHUNK), experts.contiguous(), {"EXPERTS": count, "CHUNK": _CHUNK}
    counts = outputs[0].new_empty(count * chunks)
    routing.routed_mlp_forward_count_kernel(chunks, experts, counts, slots, **sizes, **WITH_ASSERTS)
    ends = counts.cumsum(0, dtype=torch.int32)
    routing.routed_mlp_forward_sort_kernel(
        chunks, experts, weights.contiguous(), ends, *outputs, slots, TOP_K=experts.shape[1], **sizes
    )


def _most_tiles(tiles: Tensor) -> int:
    return tiles.shape[0] // 3


def plan_groups(outputs: tuple[Tensor, Tensor], offsets: Tensor, rows: int, padded: bool) -> None:
    groups = offsets.shape[0]
    routing.grouped_linear_forward_plan_kernel(
        groups, offsets.contiguous(), *outputs, rows, _most_tiles(outputs[0]), PADDED=padded, GROUPS=groups,
        ROWS=TILE_ROWS, BLOCK=next_power_of_2(groups), **WITH_ASSERTS,
    )  # fmt: skip


def _in_either_order(weight: Tensor) -> tuple[Tensor, bool]:
    """The weights with no gaps, and whether their last two dimensions are swapped in memory."""
    if weight.itemsize == 1 and weight.stride(2) == 1:  # The copy engine follows the other strides.
        return weight, False
    if not weight.is_contiguous() and weight.transpose(1, 2).is_contiguous():
        return weight, True
    return weight.contiguous(), False


def _scaling(factors: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """The scales that `rescaled` takes: those of rows, those of columns, and two single ones."""
    if not factors:
        return None, None, None, None
    return *(scale if scale.dim() else None for scale in factors), *(
        None if scale.dim() else scale for scale in factors
    )


def grouped_product(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tiles: Tensor,
    offsets: Tensor | None,
    name: str,
    factors: Sequence[Tensor],
    _dtype: torch.dtype | None,
) -> None:
    if out.numel() == 0:
        return
    input, (weight, transposed), (_, width, depth) = input.contiguous(), _in_either_order(weight), weight.shape
    tile = choose_tile(width, 2, input, weight, out, terms=depth if input.dtype == GRADIENTS else 0)
    products.grouped_product_kernel(
        tile.programs(_most_tiles(tiles) * cdiv(width, tile.columns), out), tiles,
        tile.rows(input, TILE_ROWS, tile.step), tile.weight(weight, transposed), dense(bias),
        tile.rows(out, TILE_ROWS, tile.columns // tile.parts), _scaling(factors),
        NAME=name, WIDTH=width, DEPTH=depth, TRANSPOSED=transposed, FLATTEN=tile.described, **tile.constants(input),
    )  # fmt: skip
    if offsets is not None:
        routing.clear_rest_kernel(
            4 * multiprocessors(out.device), out, offsets.contiguous(), len(offsets), len(out),
            NAME=name, WIDTH=width, BLOCK=2048,
        )  # fmt: skip


def grouped_weight_gradient(
    out: Tensor, left: Tensor, right: Tensor, groups: Tensor, _dtype: torch.dtype, name: str, factors: Sequence[Tensor]
) -> None:
    if left.numel() == 0:
        out.zero_()
        return
    left, right, (count, height, width) = left.contiguous(), right.contiguous(), out.shape
    tile, down = choose_tile(width, out.itemsize, left, right, out, terms=math.inf), cdiv(height, TILE_ROWS)
    band = max(size for size in range(1, 17) if down % size == 0)
    if factors:
        operands = tile.matrices(left, 1, TILE_ROWS, tile.step), tile.weight(right, False)
    else:
        operands = tile.rows(left, tile.step, TILE_ROWS), tile.rows(right, tile.step, tile.columns)
    products.weight_gradient_kernel(
        tile.programs(count * down * cdiv(width, tile.columns), out), groups, *operands,
        tile.matrices(out, 1, TILE_ROWS, tile.columns // tile.parts), tuple(factors) or None,
        NAME=name, GROUPS=count, HEIGHT=height, WIDTH=width, BAND=band, **tile.constants(left),
    )  # fmt: skip


def grouped_bias_gradient(out: Tensor, grad: Tensor, groups: Tensor, _dtype: torch.dtype) -> None:
    count, width = out.shape
    routing.grouped_linear_backward_bias_kernel(
        count * cdiv(width, 64), groups, grad.contiguous(), out, WIDTH=width, ROWS=64, BLOCK=64
    )


def _gate_constants(activation: str, alpha: float, limit: float, up_offset: float) -> dict[str, Any]:
    return {
        "ACTIVATION": activation,
        "ALPHA": alpha,
        "LIMIT": None if limit == math.inf else limit,
        "UP_OFFSET": up_offset,
    }


def routed_gate_forward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scales: Tensor,
    tiles: Tensor,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    up_offset: float,
    _save: bool,
    factors: Sequence[Tensor],
    _dtype: torch.dtype | None,
) -> None:
    hidden, projected, hidden_scale = outputs
    if hidden_scale is not None:
        hidden_scale.zero_()
    if hidden.numel() == 0:
        return
    input, (weight, transposed), (_, width, depth) = input.contiguous(), _in_either_order(weight), weight.shape
    tile = choose_tile(width, 1, input, weight, hidden)
    results = hidden, *((None, None) if projected is None else projected)
    products.routed_mlp_forward_gate_kernel(
        tile.programs(_most_tiles(tiles) * cdiv(width, tile.columns), input), tiles, tokens, scales, input,
        tile.weight(weight, transposed, paired=not interleaved), dense(bias),
        *(tile.rows(result, TILE_ROWS, tile.columns // 2 // tile.parts) for result in results),
        _scaling(factors), hidden_scale, **_gate_constants(activation, alpha, limit, up_offset),
        INTERLEAVED=interleaved, WIDTH=width, DEPTH=depth, TRANSPOSED=transposed, FLATTEN=tile.described,
        **tile.constants(input),
    )  # fmt: skip


def routed_gate_backward(
    outputs: tuple[Tensor, Tensor | None, Tensor | None],
    grad_out: Tensor,
    down_weight: Tensor,
    projected: Tensor,
    rows: Tensor,
    tokens: Tensor,
    scales: Tensor,
    tiles: Tensor,
    activation: str,
    interleaved: bool,
    alpha: float,
    limit: float,
    up_offset: float,
    _weights_dtype: torch.dtype | None,
    factors: Sequence[Tensor],
) -> None:
    grad, grad_weights, grad_scale = outputs
    if grad_scale is not None:
        grad_scale.zero_()
    if (slots := len(grad)) == 0:
        return
    grad_out, projected, (_, depth, width) = grad_out.contiguous(), projected.contiguous(), down_weight.shape
    weight, transposed = _in_either_order(down_weight.transpose(1, 2))
    tile = choose_tile(width, 8 if interleaved else 4, grad_out, weight, projected, terms=depth)
    blocks, part = cdiv(width, tile.columns), tile.columns // tile.parts
    partials = scales.new_empty(blocks, slots)
    if interleaved:
        grads = [tile.rows(grad, TILE_ROWS, 2 * part), None]
    else:
        grads = [tile.rows(half, TILE_ROWS, part) for half in grad.chunk(2, 1)]
    products.routed_mlp_backward_gate_kernel(
        tile.programs(_most_tiles(tiles) * blocks, grad), tiles, tokens, scales, grad_out,
        tile.weight(weight, transposed), *projected, *grads, partials, _scaling(factors), grad_scale, slots,
        **_gate_constants(activation, alpha, limit, up_offset),
        WIDTH=width, DEPTH=depth, TRANSPOSED=transposed, FLATTEN=tile.described, **tile.constants(grad_out),
    )  # fmt: skip
    if grad_weights is not None:
        routing.routed_mlp_backward_weights_kernel(
            cdiv(slots, 256), partials, rows, grad_weights, slots, PARTS=blocks, BLOCK=256
        )


def _by_token(kernel: Kernel, values: Tensor, rows: Tensor, out: Tensor, **constants: Any) -> None:
    (tokens, top_k), width = rows.shape, out.shape[1]
    block = min(next_power_of_2(width), 1024)
    kernel(
        tokens * cdiv(width, block), values.contiguous(), rows, out, **constants, TOP_K=top_k, WIDTH=width, BLOCK=block
    )


def combine_rows(out: Tensor, values: Tensor, rows: Tensor, _dtype: torch.dtype, direction: str) -> None:
    _by_token(routing.combine_kernel, values, rows, out, DIRECTION=direction)


def gather_rows(out: Tensor, values: Tensor, rows: Tensor) -> None:
    _by_token(routing.routed_mlp_backward_gather_kernel, values, rows, out)


def routed_rows_in_fp8(
    outputs: tuple[Tensor | None, Tensor | None],
    values: Tensor,
    tokens: Tensor | None,
    tiles: Tensor,
    scale: Tensor,
    dtype: torch.dtype,
    *_wanted: bool,
) -> None:
    if values.numel() == 0:
        return
    width = values.shape[1]
    fp8_kernels.fp8_routed_mlp_backward_cast_kernel(
        _most_tiles(tiles) * cdiv(width, _CAST_COLUMNS), tiles, tokens, values.contiguous(), scale,
        *map(rounding_target, outputs), LARGEST=LARGEST[dtype], WIDTH=width, ROWS=TILE_ROWS, BLOCK=_CAST_COLUMNS,
    )  # fmt: skip
