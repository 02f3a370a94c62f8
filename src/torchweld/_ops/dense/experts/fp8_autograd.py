"""`RoutedMLP` with all six products in FP8. All experts' weights are scaled as one matrix, in the order of memory."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, dtype_of, refuse_double_backward
from torchweld._ops.dense.experts import operators as ops
from torchweld._ops.dense.experts.autograd import gate_options
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8 import operators as casts
from torchweld._ops.dense.fp8.autograd import Scaled, weights_by_columns, weights_by_rows
from torchweld._ops.dense.fp8.copies import Copies
from torchweld._ops.dense.fp8.formats import GRADIENTS, LARGEST, VALUES, matrix_scale

_RANGE_OF_E5M2_OVER_E4M3 = round(LARGEST[GRADIENTS] / LARGEST[VALUES])


class Storage(NamedTuple):
    """Whether a stack of weights has its last two dimensions swapped in memory, and its kept FP8 copies if any."""

    transposed: bool
    copies: Copies | None


def _by_rows(stored: Tensor, copies: Copies | None) -> Scaled:
    values, scales = weights_by_rows(casts, [stored.flatten(0, 1)], copies)
    return Scaled(values.view(stored.shape), scales)


def _by_columns(stored: Tensor, scales: Tensor, copies: Copies | None) -> Scaled:
    values, scale = weights_by_columns(casts, [stored.flatten(0, 1)], scales, copies)
    return Scaled(values.unflatten(1, stored.shape[:2]).transpose(0, 1), scale)


def _for_forward(weight: Tensor, storage: Storage) -> tuple[Scaled, Tensor]:
    """The weights in FP8, and the scales of the stored rows."""
    if not storage.transposed:
        rows = _by_rows(weight, storage.copies)
        return rows, rows.scale
    stored, copies = weight.transpose(1, 2), storage.copies
    scales = casts.fp8_scales(stored.flatten(0, 1)) if copies is None else _by_rows(stored, copies).scale
    return _by_columns(stored, scales, copies), scales


def _for_backward(weight: Tensor, scales: Tensor, storage: Storage) -> Scaled:
    """Their transposes."""
    if storage.transposed:
        return _by_rows(weight.transpose(1, 2), storage.copies)
    return _by_columns(weight, scales, storage.copies)


def _by_tiles(values: Tensor, tokens: Tensor | None, tiles: Tensor, scale: Any, dtype: torch.dtype) -> Scaled:
    return Scaled(
        ops.routed_rows_in_fp8(values, tokens, tiles, scale, dtype=dtype, by_rows=False, by_columns=True)[1], scale
    )


def _weight_gradient(
    grad: Scaled, input: Scaled, groups: Tensor, storage: Storage, dtype: torch.dtype, name: str
) -> Tensor:
    left, right = (input, grad) if storage.transposed else (grad, input)
    stored = ops.grouped_weight_gradient(
        left.values, right.values, groups, dtype=dtype, name=name, factors=[left.scale, right.scale]
    )
    return stored.transpose(1, 2) if storage.transposed else stored


class RoutedMLPInFP8(Function):
    """It keeps what `RoutedMLP` does, but the gated rows in FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        gate_up_weight: Tensor,
        down_weight: Tensor,
        experts: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        gate: Gate,
        dtype: torch.dtype,
        is_differentiated: bool,
        storages: tuple[Storage, Storage],
    ) -> Tensor:
        ctx.dtypes = input.dtype, gate_up_weight.dtype, down_weight.dtype, weights.dtype, dtype_of(bias)
        ctx.gate, ctx.storages, ctx.dtype = gate_options(gate), storages, dtype
        matrix, gate_up_scales = _for_forward(gate_up_weight, storages[0])
        rows, tokens, scales, offsets = ops.sort_by_expert(experts, weights, gate_up_weight.shape[0])
        tiles, groups = ops.plan_groups(offsets, tokens.shape[0], padded=True)
        values, input_scales = casts.fp8_rows([input])
        hidden, projected, hidden_scale = ops.routed_gate_forward(
            values, matrix.values, bias, tokens, scales, tiles, **ctx.gate, save=is_differentiated,
            factors=[input_scales, matrix.scale], dtype=dtype,
        )  # fmt: skip
        del matrix
        kept = Scaled(None, None)
        if is_differentiated and ctx.needs_input_grad[2]:
            kept = _by_tiles(hidden, None, tiles, hidden_scale, VALUES)
        hidden, hidden_scales = casts.fp8_rows([hidden])
        matrix, down_scales = _for_forward(down_weight, storages[1])
        ctx.save_for_backward(
            input if ctx.needs_input_grad[1] else None, input_scales, *kept, projected, gate_up_weight, gate_up_scales,
            down_weight, down_scales, rows, tokens, scales, offsets, tiles, groups,
        )  # fmt: skip
        outputs = ops.grouped_product(
            hidden, matrix.values, None, tiles, None, name="fp8_routed_mlp_forward_down",
            factors=[hidden_scales, matrix.scale], dtype=dtype,
        )  # fmt: skip
        return ops.combine_rows(outputs, rows, dtype=dtype, direction="forward")

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("routed_mlp")
        (input, input_scales, hidden, hidden_scale, projected, gate_up_weight, gate_up_scales, down_weight, down_scales,
         rows, tokens, scales, offsets, tiles, groups) = ctx.saved_tensors  # fmt: skip
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # So that `projected` can go before the weights' gradients exist.
        needs_input, needs_gate_up, needs_down, _, needs_weights, needs_bias = ctx.needs_input_grad[:6]
        input_dtype, gate_up_dtype, down_dtype, weights_dtype, bias_dtype = ctx.dtypes
        grad_out, name, (first, second) = grad_out.contiguous(), "fp8_routed_mlp_backward", ctx.storages
        grad_input = grad_gate_up = grad_down = grad_weights = grad_bias = None
        # In e5m2 it would make the routing weights' gradient less accurate than forward's results are.
        upstream = Scaled(*casts.fp8_rows([grad_out]))
        scale: Any
        by_rows: Any
        if needs_input or needs_gate_up or needs_weights or needs_bias:
            matrix = _for_backward(down_weight, down_scales, second)
            grad, grad_weights, scale = ops.routed_gate_backward(
                upstream.values, matrix.values.transpose(1, 2), projected, rows, tokens, scales, tiles, **ctx.gate,
                weights_dtype=weights_dtype if needs_weights else None, factors=[upstream.scale, matrix.scale],
            )  # fmt: skip
            del projected, matrix
            if needs_bias:
                grad_bias = ops.grouped_bias_gradient(grad, ops.plan_groups(offsets, tokens.shape[0])[1], bias_dtype)
            by_rows, by_columns = ops.routed_rows_in_fp8(
                grad, None, tiles, scale, dtype=GRADIENTS, by_rows=needs_input, by_columns=needs_gate_up
            )
            del grad
            if needs_input:
                matrix = _for_backward(gate_up_weight, gate_up_scales, first)
                grad_input = ops.grouped_product(
                    by_rows, matrix.values, None, tiles, None, name=f"{name}_input", factors=[scale, matrix.scale],
                    dtype=ctx.dtype,
                )  # fmt: skip
                del by_rows, matrix
                grad_input = ops.combine_rows(grad_input, rows, dtype=input_dtype, direction="backward")
            if needs_gate_up:
                grad_gate_up = _weight_gradient(
                    Scaled(by_columns, scale), _by_tiles(input, tokens, tiles, matrix_scale(input_scales), VALUES),
                    groups, first, gate_up_dtype, f"{name}_gate_up_weight",
                )  # fmt: skip
            del by_columns
        if needs_down:
            scale = matrix_scale(upstream.scale) / _RANGE_OF_E5M2_OVER_E4M3
            del upstream
            grad_down = _weight_gradient(
                _by_tiles(grad_out, tokens, tiles, scale, GRADIENTS), Scaled(hidden, hidden_scale), groups,
                second, down_dtype, f"{name}_down_weight",
            )  # fmt: skip
        return grad_input, grad_gate_up, grad_down, None, grad_weights, grad_bias, None, None, None, None
