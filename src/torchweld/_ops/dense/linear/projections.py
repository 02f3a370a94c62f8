"""Linear layers on one input. Their products sum the input's gradient, which autograd would add up in extra passes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.library import Function, dtype_of, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import add_product_, as_matrix, linear_product, product, weight_gradient
from torchweld._ops.dense.linear.autograd import are_adjacent, side_by_side
from torchweld._ops.dense.pointwise.autograd import pointwise_backward


class Plan(NamedTuple):
    """
    Attributes:
        dtype: That of the products.
        widths: Of the results: one for each layer, or the parts into which a single layer's result is cut.
        operands: The weights and the biases, already in `dtype`. Those of all layers may be stacked into one of each.
        relu: Apply a ReLU to a single result.
        one_product: With a single matrix, make the results views of one product.
        passthrough: Also return a view of the input. Its gradient becomes part of the input's, and is overwritten.
    """

    dtype: torch.dtype
    widths: Sequence[int]
    operands: tuple[Sequence[Tensor], Sequence[Tensor | None]] | None = None
    relu: bool = False
    one_product: bool = False
    passthrough: bool = False


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return product(left, right, dtype)
    if torch.compiler.is_compiling() and total.dtype != left.dtype:
        return total + product(left, right, dtype)
    add_product_(total, left, right)
    return total


class Projections(Function):
    """`params` are the layers' weights, then their biases."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, plan: Plan, *params: Any) -> tuple[Tensor, ...]:
        count, widths = len(params) // 2, plan.widths
        operands: Any = plan.operands
        if operands is None:
            operands = [cast(param, plan.dtype) for param in params]
            operands = operands[:count], operands[count:]
        (matrices, shifts), rows = operands, cast(input, plan.dtype)
        if len(matrices) == len(widths):
            results = [linear_product(rows, *layer, plan.relu) for layer in zip(matrices, shifts, strict=True)]
        elif plan.one_product:
            results = list(linear_product(rows, matrices[0], shifts[0]).split_with_sizes(widths, -1))
        else:
            parts = [None] * len(widths) if shifts[0] is None else shifts[0].split_with_sizes(widths)
            results = [
                linear_product(rows, *layer) for layer in zip(matrices[0].split_with_sizes(widths), parts, strict=True)
            ]
        # A view made in here could not be modified in place afterwards, so each result is detached from its base.
        results = [result.detach() for result in results]
        ctx.set_materialize_grads(False)
        ctx.count, ctx.widths, ctx.shape = count, widths, input.shape
        ctx.input_dtype, ctx.dtypes = input.dtype, list(map(dtype_of, params))
        learns = any(ctx.needs_input_grad[2 : 2 + count])
        ctx.save_for_backward(rows if learns else None, results[0] if plan.relu else None, *matrices)
        return (*results, input.view_as(input)) if plan.passthrough else tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear")
        input, rectified, *matrices = ctx.saved_tensors
        count, widths, needs = ctx.count, ctx.widths, ctx.needs_input_grad[2:]
        passed = grads[-1] if len(grads) > len(widths) else None
        total = None if passed is None else as_matrix(passed.contiguous())
        dtypes = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, needs, strict=True)]
        layers = LayerGradients(input, ctx.input_dtype if ctx.needs_input_grad[0] else None, total)
        grads = grads[: len(widths)]
        if rectified is not None and grads[0] is not None:
            grad, grad_bias, _ = pointwise_backward(
                grads[0], input=rectified, activation="relu", input_dtype=rectified.dtype, bias_dtype=dtypes[1]
            )
            results = [layers.add(grad, matrices[0], dtypes[0], None)[0], grad_bias]
        elif len(matrices) < len(widths) and (packed := _packed(grads, dtypes, count)):
            results = [layers.add(packed[0], matrices[0], dtypes[0], None)[0], packed[1]]
            if count > 1:
                results = [
                    part for whole in results for part in ([None] * count if whole is None else whole.chunk(count))
                ]
        elif count < len(widths):
            results = layers.add_parts(grads, matrices[0], widths, *dtypes)
        else:
            matrices = matrices if len(matrices) == count else matrices[0].split_with_sizes(widths)
            pairs = [layers.add(grads[index], matrices[index], *dtypes[index::count]) for index in range(count)]
            results = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
        total = layers.total if ctx.needs_input_grad[0] else None
        return None if total is None else total.view(size=ctx.shape), None, *results


def _packed(grads: Sequence[Any], dtypes: list[Any], count: int) -> tuple[Tensor, Tensor | None] | None:
    """The gradients side by side, and their column sums, where that costs no pass that is not needed anyway."""
    if len(set(dtypes[:count])) > 1 or len(set(dtypes[count:])) > 1 or any(grad is None for grad in grads):
        return None
    if any(grad.shape[-1] != grads[0].shape[-1] for grad in grads):
        return None
    rows = math.prod(grads[0].shape[:-1])
    parts = [grad.reshape(1, rows, 1, grad.shape[-1]) for grad in grads]
    if dtypes[-1] is None and not are_adjacent(parts):
        return None
    return side_by_side(parts, dtypes[-1])


class LayerGradients:
    """Works out the gradients of one layer after another.

    Attributes:
        total: The input's gradient so far, as a matrix.
    """

    def __init__(self, input: Any, input_dtype: torch.dtype | None, total: Tensor | None) -> None:
        self._input, self._input_dtype, self.total = input, input_dtype, total

    def add(self, grad: Any, matrix: Tensor, weight_dtype: Any, bias_dtype: Any) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of the weight and the bias: each if it is given a dtype."""
        if grad is None:
            return None, None
        grad = as_matrix(grad)
        if self._input_dtype is not None:
            self.total = _add_product(self.total, grad, matrix, self._input_dtype)
        grad_weight = None if weight_dtype is None else weight_gradient(grad, self._input, matrix, weight_dtype)
        return grad_weight, None if bias_dtype is None else column_sums(grad, bias_dtype)

    def add_parts(
        self, grads: Sequence[Any], matrix: Tensor, widths: Sequence[int], weight_dtype: Any, bias_dtype: Any
    ) -> list[Tensor | None]:
        """For a layer whose result was cut up. Each part's product writes its own rows of the weight's gradient."""
        like = next((grad for grad in grads if grad is not None), None)
        if like is None:
            return [None, None]
        grads = [
            as_matrix(like.new_zeros(*like.shape[:-1], width) if grad is None else grad)
            for grad, width in zip(grads, widths, strict=True)
        ]
        in_place = weight_dtype is not None and not torch.compiler.is_compiling()
        layers = zip(grads, matrix.split_with_sizes(widths), strict=True)
        pairs: Any = [self.add(*layer, None if in_place else weight_dtype, bias_dtype) for layer in layers]
        results = [None if parts[0] is None else torch.cat(parts) for parts in zip(*pairs, strict=True)]
        if in_place:
            results[0] = whole = torch.empty_like(matrix, dtype=weight_dtype)
            for rows, grad in zip(whole.split_with_sizes(widths), grads, strict=True):
                add_product_(rows, grad.t(), as_matrix(self._input), beta=0.0)
        return results
