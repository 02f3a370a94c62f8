"""Linear layers on one input. Their products sum the input's gradient, which autograd would add up in extra passes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.library import Function, dtype_of, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import add_product_, as_matrix, linear_product, product, weight_gradient
from torchweld._ops.dense.linear.autograd import side_by_side


def _stackable(tensors: Sequence[Any], dtype: torch.dtype) -> bool:
    """Whether they are alike, and have to be copied to `dtype` in any case."""
    first = tensors[0]
    if len(tensors) == 1 or first is None or first.dtype == dtype:
        return False
    return all(other is not None and other.shape == first.shape and other.dtype == first.dtype for other in tensors[1:])


def _stack(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    stacked = tensors[0].new_empty(len(tensors), *tensors[0].shape, dtype=dtype)
    torch._foreach_copy_(stacked.unbind(), list(tensors))
    return stacked


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return product(left, right, dtype)
    add_product_(total, left, right)
    return total


class Projections(Function):
    """`params` are the layers' weights, then their biases. It returns each layer's result, and then a *port*.

    The port has the input's shape and no data. A gradient sent to it becomes part of the input's, and is overwritten.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, dtype: torch.dtype, *params: Any) -> tuple[Tensor, ...]:
        count = len(params) // 2
        weights, biases = params[:count], params[count:]
        ctx.set_materialize_grads(False)
        ctx.count, ctx.input_dtype, ctx.dtypes = count, input.dtype, list(map(dtype_of, params))
        port = input.new_empty_strided(input.shape, [0] * input.dim())
        input = cast(input, dtype)
        ctx.stacked = _stackable(weights, dtype) and len(set(ctx.dtypes[count:])) == 1
        if ctx.stacked:
            kept = [_stack(weights, dtype)]
            weights, biases = kept[0].unbind(), _stack(biases, dtype).unbind() if _stackable(biases, dtype) else biases
        else:
            kept = [cast(weight, dtype) for weight in weights]
            weights = tuple(kept)
        ctx.save_for_backward(input if any(ctx.needs_input_grad[2 : 2 + count]) else None, *kept)
        ctx.shape = input.shape
        layers = zip(weights, biases, strict=True)
        # A view made in here could not be modified in place afterwards, so each result is detached from its base.
        return *(linear_product(input, weight, cast(bias, dtype)).detach() for weight, bias in layers), port

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear")
        input, *weights = ctx.saved_tensors
        count, needs_input, needs = ctx.count, ctx.needs_input_grad[0], ctx.needs_input_grad[2:]
        total = None if grads[-1] is None else as_matrix(grads[-1].contiguous())
        results: list[Tensor | None] = [None] * (2 * count)
        if ctx.stacked and all(needs[:count]) and all(grad is not None for grad in grads[:count]):
            parts = [grad.reshape(1, math.prod(ctx.shape[:-1]), 1, grad.shape[-1]) for grad in grads[:count]]
            packed, grad_bias = side_by_side(parts, ctx.dtypes[-1] if any(needs[count:]) else None)
            packed, weight = packed[0], weights[0].flatten(0, 1)
            if needs_input:
                total = _add_product(total, packed, weight, ctx.input_dtype)
            results[:count] = weight_gradient(packed, input, weight, ctx.dtypes[0]).chunk(count)
            if grad_bias is not None:
                results[count:] = grad_bias.chunk(count)
        else:
            for index, weight in enumerate(weights[0] if ctx.stacked else weights):
                if grads[index] is None:
                    continue
                grad = as_matrix(grads[index])
                if needs_input:
                    total = _add_product(total, grad, weight, ctx.input_dtype)
                if needs[index]:
                    results[index] = weight_gradient(grad, input, weight, ctx.dtypes[index])
                if needs[count + index]:
                    results[count + index] = column_sums(grad, ctx.dtypes[count + index])
        return total.view(size=ctx.shape) if needs_input and total is not None else None, None, *results
