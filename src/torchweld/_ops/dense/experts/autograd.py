"""The experts' Functions. Each casts its weights itself, so that their gradients are written once."""

import math
from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, dtype_of, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._ops.dense.experts.operators import (
    combine_rows,
    gather_rows,
    grouped_bias_gradient,
    grouped_product,
    grouped_weight_gradient,
    plan_groups,
    routed_gate_backward,
    routed_gate_forward,
    sort_by_expert,
)
from torchweld._ops.dense.experts.reference import Gate


def gate_options(gate: Gate) -> dict[str, Any]:
    return {
        "activation": gate.activation,
        "interleaved": gate.interleaved,
        "alpha": gate.alpha,
        "limit": math.inf if gate.limit is None else gate.limit,
        "up_offset": gate.up_offset,
    }


def _weight_gradient(
    weight: Tensor, grad: Tensor, input: Tensor, groups: Tensor, dtype: torch.dtype, name: str
) -> Tensor:
    """Laid out as `weight` is, which saves autograd a copy."""
    if not torch.compiler.is_compiling() and weight.stride(2) > weight.stride(1):
        return grouped_weight_gradient(input, grad, groups, dtype=dtype, name=name).transpose(1, 2)
    return grouped_weight_gradient(grad, input, groups, dtype=dtype, name=name)


class GroupedLinear(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        ctx.dtypes = input.dtype, weight.dtype, dtype_of(bias)
        input, weight = cast(input, dtype), cast(weight, dtype)
        tiles, groups = plan_groups(offsets, input.shape[0])
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight, offsets, tiles, groups)
        return grouped_product(input, weight, bias, tiles, offsets, name="grouped_linear_forward")

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("grouped_linear")
        input, weight, offsets, tiles, groups = ctx.saved_tensors
        needs_input, needs_weight, _, needs_bias = ctx.needs_input_grad[:4]
        input_dtype, weight_dtype, bias_dtype = ctx.dtypes
        grad, name = grad_out.contiguous(), "grouped_linear_backward"
        grad_input = grad_weight = grad_bias = None
        if needs_input:
            grad_input = grouped_product(grad, weight.transpose(1, 2), None, tiles, offsets, name=f"{name}_input")
        if needs_weight:
            grad_weight = _weight_gradient(weight, grad, input, groups, weight_dtype, f"{name}_weight")
        if needs_bias:
            grad_bias = grouped_bias_gradient(grad, groups, bias_dtype)
        return cast(grad_input, input_dtype), grad_weight, None, grad_bias, None


class RoutedMLP(Function):
    """It keeps the input itself and three rows of the experts' width for each choice, but none of the input's width."""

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
    ) -> Tensor:
        ctx.dtypes = input.dtype, gate_up_weight.dtype, down_weight.dtype, weights.dtype, dtype_of(bias)
        ctx.gate = gate_options(gate)
        input, gate_up_weight, down_weight = cast(input, dtype), cast(gate_up_weight, dtype), cast(down_weight, dtype)
        rows, tokens, scales, offsets = sort_by_expert(experts, weights, gate_up_weight.shape[0])
        tiles, groups = plan_groups(offsets, tokens.shape[0])
        hidden, projected, _ = routed_gate_forward(
            input, gate_up_weight, bias, tokens, scales, tiles, **ctx.gate, save=is_differentiated
        )
        ctx.save_for_backward(
            input if ctx.needs_input_grad[1] else None, hidden if ctx.needs_input_grad[2] else None, projected,
            gate_up_weight, down_weight, rows, tokens, scales, tiles, groups,
        )  # fmt: skip
        outputs = grouped_product(hidden, down_weight, None, tiles, None, name="routed_mlp_forward_down")
        return combine_rows(outputs, rows, dtype=dtype, direction="forward")

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("routed_mlp")
        input, hidden, projected, gate_up_weight, down_weight, rows, tokens, scales, tiles, groups = ctx.saved_tensors
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()  # So that `projected` can go before the weights' gradients exist.
        needs_input, needs_gate_up, needs_down, _, needs_weights, needs_bias = ctx.needs_input_grad[:6]
        input_dtype, gate_up_dtype, down_dtype, weights_dtype, bias_dtype = ctx.dtypes
        grad_out, name = grad_out.contiguous(), "routed_mlp_backward"
        grad_input = grad_gate_up = grad_down = grad_weights = grad_bias = None
        if needs_input or needs_gate_up or needs_weights or needs_bias:
            grad, grad_weights, _ = routed_gate_backward(
                grad_out, down_weight, projected, rows, tokens, scales, tiles, **ctx.gate,
                weights_dtype=weights_dtype if needs_weights else None,
            )  # fmt: skip
            del projected
            if needs_input:  # First, so that its wide rows are freed before the weights' gradients exist.
                grad_input = grouped_product(
                    grad, gate_up_weight.transpose(1, 2), None, tiles, None, name=f"{name}_input"
                )
                grad_input = combine_rows(grad_input, rows, dtype=input_dtype, direction="backward")
            if needs_gate_up:
                grad_gate_up = _weight_gradient(
                    gate_up_weight, grad, gather_rows(input, rows), groups, gate_up_dtype, f"{name}_gate_up_weight"
                )
            if needs_bias:
                grad_bias = grouped_bias_gradient(grad, groups, bias_dtype)
            del grad
        if needs_down:
            grad_down = _weight_gradient(
                down_weight, gather_rows(grad_out, rows), hidden, groups, down_dtype, f"{name}_down_weight"
            )
        return grad_input, grad_gate_up, grad_down, None, grad_weights, grad_bias, None, None, None
