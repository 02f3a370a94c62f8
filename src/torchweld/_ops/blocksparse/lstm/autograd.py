"""The LSTM's operators and Functions. An operator runs a whole sequence, so a tracer sees no loop."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import weight_gradient
from torchweld._ops.blocksparse.lstm.reference import Form
from torchweld._ops.blocksparse.matmul.autograd import block_product, block_sample
from torchweld._ops.blocksparse.matmul.layout import BlockLayout


@operator()
def lstm_forward(
    projected: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    *,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    key: str,
    forget_bias: float,
    eps: float,
    for_backward: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The hidden states; the cells from the first, or two that take turns; the gates' sums; and their norms' rstds."""
    steps, rows, width = projected.shape[0], *hidden.shape
    return (
        projected.new_empty(steps, rows, width),
        projected.new_empty(steps + 1 if for_backward else 2, rows, width, dtype=torch.float32),
        allocate_like(projected, projected.dtype if for_backward else None),
        allocate_like(projected, None if gain is None else torch.float32, (steps, rows, 4)),
    )


@operator()
def lstm_backward(
    grad_hiddens: Tensor,
    grad_cell: Tensor,
    cells: Tensor,
    saved: Tensor,
    rstds: Tensor | None,
    weight: Tensor,
    *,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    key: str,
    forget_bias: float,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of the sums, then a step of zeros; of the first cell; and with a gain, of it and the bias."""
    grad_gain, grad_bias = (allocate_like(cells, None if gain is None else cells.dtype, saved.shape[2:]) for _ in "12")
    return saved.new_empty(saved.shape[0] + 1, *saved.shape[1:]), cells.new_empty(cells.shape[1:]), grad_gain, grad_bias


@operator()
def lstm_gates_forward(gates: Tensor, cell: Tensor, bias: Tensor | None, forget_bias: float) -> tuple[Tensor, Tensor]:
    return gates.new_empty(cell.shape), cell.new_empty(cell.shape)


@operator()
def lstm_gates_backward(
    grad_hidden: Tensor, grad_cell: Tensor, gates: Tensor, cell: Tensor, bias: Tensor | None, forget_bias: float
) -> tuple[Tensor, Tensor]:
    return gates.new_empty(gates.shape), cell.new_empty(cell.shape)


class Recurrence(Function):
    """One layer and direction, from the input's projections: every hidden state, and the last cell."""

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        hidden: Tensor,
        cell: Tensor,
        weight: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        layout: BlockLayout | None,
        form: Form,
    ) -> tuple[Tensor, Tensor]:
        ctx.layout, ctx.form, ctx.weight_dtype = layout, form, weight.dtype
        hidden, weight = cast(hidden, projected.dtype), cast(weight, projected.dtype)
        key = "" if layout is None else layout._key
        hiddens, cells, saved, rstds = lstm_forward(
            projected, hidden, cell, weight, gain=gain, bias=bias, key=key,
            forget_bias=form.forget_bias, eps=form.eps, for_backward=form.for_backward,
        )  # fmt: skip
        ctx.save_for_backward(hidden, hiddens, cells, saved, rstds, weight, gain, bias)
        return hiddens, cells[-1 if form.for_backward else projected.shape[0] % 2].to(projected.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad_hiddens: Tensor, grad_last_cell: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("LSTM")
        hidden, hiddens, cells, saved, rstds, weight, gain, bias = ctx.saved_tensors
        key, width, needs = "" if ctx.layout is None else ctx.layout._key, hidden.shape[1], ctx.needs_input_grad
        grad_sums, grad_cell, grad_gain, grad_bias = lstm_backward(
            grad_hiddens, grad_last_cell, cells, saved, rstds, weight,
            gain=gain, bias=bias, key=key, forget_bias=ctx.form.forget_bias,
        )  # fmt: skip
        grad_sums, grad_hidden, grad_weight = grad_sums[:-1], None, None
        if needs[1] and key:
            grad_hidden = block_product(grad_sums[:1], weight, key=key, transposed=True, backward=True, features=width)[
                0
            ]
        elif needs[1]:
            grad_hidden = grad_sums[0] @ weight
        if needs[3]:  # One product over all the steps.
            left, right = grad_sums.flatten(0, 1), torch.cat([hidden, hiddens[:-1].flatten(0, 1)])
            if key:
                grad_weight = block_sample(
                    left[None], right[None], key=key, backward=True,
                    blocks=weight.shape[0], size=weight.shape[-1], dtype=ctx.weight_dtype,
                )[0]  # fmt: skip
            else:
                grad_weight = weight_gradient(left, right, weight, ctx.weight_dtype)
        if needs[5] and gain is None:
            grad_bias = column_sums(grad_sums, bias.dtype)
        return grad_sums, grad_hidden, grad_cell, grad_weight, grad_gain, grad_bias if needs[5] else None, None, None


class Gates(Function):
    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, cell: Tensor, bias: Tensor | None, forget_bias: float
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(gates, cell, bias)
        ctx.forget_bias, ctx.bias_dtype = forget_bias, dtype_of(bias)
        return lstm_gates_forward(gates, cell, bias, forget_bias)

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("lstm_gates")
        gates, cell, bias = ctx.saved_tensors
        grad_gates, grad_last_cell = lstm_gates_backward(grad_hidden, grad_cell, gates, cell, bias, ctx.forget_bias)
        grad_bias = column_sums(grad_gates, ctx.bias_dtype) if ctx.needs_input_grad[2] else None
        return grad_gates, grad_last_cell, grad_bias, None
