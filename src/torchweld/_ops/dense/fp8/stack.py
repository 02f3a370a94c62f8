"""The FP8 products of layers on one input, for a Function that does more with their results, as LoRA's does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.products import as_matrix, scaled_product
from torchweld._ops.dense.fp8 import operators
from torchweld._ops.dense.fp8.autograd import (
    Form,
    Scaled,
    for_each_layer,
    joined_bias,
    products,
    weights_by_columns,
    weights_by_rows,
    with_zeros,
)
from torchweld._ops.dense.fp8.copies import Copies
from torchweld._ops.dense.fp8.formats import matrix_scale


def stack_forward(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], dtype: torch.dtype, copies: Copies | None
) -> tuple[list[Tensor], tuple[Tensor, Tensor]]:
    """Each layer's result, and the scales that `stack_backward` takes."""
    matrix, rows = weights_by_rows(operators, weights, copies), Scaled(*operators.fp8_rows([as_matrix(input)]))
    form = Form(dtype, [weight.shape[0] for weight in weights], True)
    results = products(rows, matrix, joined_bias(weights, biases), form)
    return [result.view(*input.shape[:-1], result.shape[1]) for result in results], (rows.scale, matrix.scale)


def stack_backward(
    grads: Sequence[Any],
    input: Any,
    weights: Sequence[Tensor],
    scales: tuple[Tensor, Tensor],
    copies: Copies | None,
    input_dtype: torch.dtype | None,
    dtypes: Sequence[Any],
) -> tuple[Tensor | None, list[Tensor | None]]:
    """The input's gradient as a matrix, and those of the weights and then the biases: each if it is given a dtype."""
    count, widths = len(weights), [weight.shape[0] for weight in weights]
    dtypes = [None if grads[index % count] is None else dtype for index, dtype in enumerate(dtypes)]
    wanted = [any(dtype is not None for dtype in some) for some in ([input_dtype], dtypes[:count], dtypes[count:])]
    if not any(wanted):
        return None, [None] * len(dtypes)
    by_rows, by_columns, scale, sums = operators.fp8_gradient(with_zeros(grads, widths), *wanted)
    grad_input = grad_weights = None
    if by_rows is not None and input_dtype is not None:
        matrix = weights_by_columns(operators, weights, scales[1], copies)
        grad_input = scaled_product(by_rows, scale[0], matrix.values, matrix.scale, input_dtype)
    if by_columns is not None:
        input_scale = matrix_scale(scales[0])
        columns = operators.fp8_columns([as_matrix(input)], input_scale)
        grad_weights = scaled_product(by_columns, scale[0], columns, input_scale, weights[0].dtype)
    return grad_input, for_each_layer(grad_weights, weights, dtypes[:count]) + for_each_layer(
        sums, weights, dtypes[count:]
    )
