"""The operator of `index_mul_2d`, and two Functions that are each other's derivatives."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, operator


@operator()
def index_mul(
    table: Tensor | None, values: Tensor, others: Tensor | None, index: Tensor, rows: int
) -> tuple[Tensor | None, Tensor | None]:
    """`table[index] * values`, and `values * others` summed into `rows` rows by `index`: each if it has its operand."""
    return (
        allocate_like(values, None if table is None else values.dtype),
        allocate_like(values, None if others is None else values.dtype, (rows, values.shape[1])),
    )


class Gather(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, factors: Tensor, index: Tensor) -> Any:
        ctx.save_for_backward(table, factors, index)
        return index_mul(table, factors, None, index, table.shape[0])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, factors, index = ctx.saved_tensors
        rows, (needs_table, needs_factors) = table.shape[0], ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            grad_table = _Scatter.apply(grad, factors, index, rows) if needs_table else None
            return grad_table, Gather.apply(table, grad, index) if needs_factors else None, None
        wanted = table if needs_factors else None, grad, factors if needs_table else None
        grad_factors, grad_table = index_mul(*wanted, index, rows)
        return grad_table, grad_factors, None


class _Scatter(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, others: Tensor, index: Tensor, rows: int) -> Any:
        ctx.save_for_backward(values, others, index)
        return index_mul(None, values, others, index, rows)[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, others, index = ctx.saved_tensors
        grad_values = Gather.apply(grad, others, index) if ctx.needs_input_grad[0] else None
        return grad_values, Gather.apply(grad, values, index) if ctx.needs_input_grad[1] else None, None, None
