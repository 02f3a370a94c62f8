"""Functions around cuBLAS's products. Each casts its weight itself, so that a weight's gradient is written once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._core.column_sums import column_sums
from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._core.precision import cast
from torchweld._core.products import add_product_, as_matrix, input_gradient, linear_product, product, weight_gradient
from torchweld._ops.dense.gated.autograd import gated_backward, gated_forward
from torchweld._ops.dense.linear import reference
from torchweld._ops.dense.linear.reference import Activation
from torchweld._ops.dense.pointwise.autograd import pointwise_backward, pointwise_forward


@operator()
def pack_heads(parts: Sequence[Tensor], bias_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """`[A, B, heads, size]` tensors side by side as `[A, B, parts * heads * size]`, and the sum of each column."""
    outer, inner, heads, size = parts[0].shape
    packed = parts[0].new_empty(outer, inner, len(parts) * heads * size)
    return packed, allocate_like(packed, bias_dtype, packed.shape[-1:])


def side_by_side(parts: Sequence[Tensor], bias_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """`pack_heads`, with no copy of parts that already lie so, as our attention's gradients do."""
    if not are_adjacent(parts):
        return pack_heads(parts, bias_dtype)
    outer, inner, heads, size = parts[0].shape
    row = len(parts) * heads * size
    packed = parts[0].as_strided((outer, inner, row), (inner * row, row, 1))
    return packed, None if bias_dtype is None else column_sums(packed, bias_dtype)


def are_adjacent(parts: Sequence[Tensor]) -> bool:
    if torch.compiler.is_compiling():
        return False
    shape, whole, offset = parts[0].shape, parts[0]._base, parts[0].storage_offset()
    width = shape[2] * shape[3]
    wanted = shape[1] * len(parts) * width, len(parts) * width, shape[3], 1
    for index, part in enumerate(parts):
        if whole is None or part._base is not whole or part.storage_offset() != offset + index * width:
            return False
        if any(size != 1 and stride != due for size, stride, due in zip(shape, part.stride(), wanted, strict=True)):
            return False
    return True


class Linear(Function):
    """A product in `dtype`, with the bias and an optional ReLU in cuBLAS's epilogue."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        relu: bool,
        main_grad: Tensor | None,
    ) -> Tensor:
        ctx.dtypes, ctx.main_grad = (input.dtype, weight.dtype, dtype_of(bias)), main_grad
        input, weight, bias = cast(input, dtype), cast(weight, dtype), cast(bias, dtype)
        # A view made in here could not be modified in place afterwards.
        out = linear_product(input, weight, bias, relu).detach()
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight, out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear")
        input, weight, out = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        input_dtype, weight_dtype, bias_dtype = ctx.dtypes
        grad: Any = grad_out
        grad_input = grad_weight = grad_bias = None
        if out is not None:
            summed = bias_dtype if needs_bias else None
            grad, grad_bias, _ = pointwise_backward(
                grad_out, input=out, activation="relu", input_dtype=out.dtype, bias_dtype=summed
            )
        elif needs_bias:
            grad_bias = column_sums(grad, bias_dtype)
        grad = as_matrix(grad)
        if needs_input:
            grad_input = product(grad, weight, input_dtype).view(*grad_out.shape[:-1], weight.shape[1])
        if needs_weight and ctx.main_grad is not None:
            add_product_(ctx.main_grad, grad.t(), as_matrix(input))
        elif needs_weight:
            grad_weight = weight_gradient(grad, input, weight, weight_dtype)
        return grad_input, grad_weight, grad_bias, None, None, None


class ProjectHeads(Function):
    """A packed projection, split into heads. Backward packs the parts' gradients and sums the bias's in one pass."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, parts: int, heads: int
    ) -> tuple[Tensor, ...]:
        ctx.weight_dtype, ctx.bias_dtype = weight.dtype, dtype_of(bias)
        weight = cast(weight, input.dtype)
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        return reference.split_heads(linear_product(input, weight, cast(bias, input.dtype)), parts, heads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("attention")
        input, weight = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        packed, grad_bias = side_by_side(grads, ctx.bias_dtype if needs_bias else None)
        grad_input = input_gradient(packed, weight, packed.dtype) if needs_input else None
        grad_weight = weight_gradient(packed, input, weight, ctx.weight_dtype) if needs_weight else None
        return grad_input, grad_weight, grad_bias, None, None


class ActivateLinear(Function):
    """`linear(dropout(activation(input + input_bias) * up), weight, bias)`, with `up` or `input_bias`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        input_bias: Tensor | None,
        up: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        seed: Tensor | None,
        form: Activation,
    ) -> Tensor:
        ctx.weight_dtype, ctx.bias_dtype = weight.dtype, dtype_of(bias)
        ctx.activation, ctx.p, ctx.gated = form.name, form.p, form.gated
        weight = cast(weight, input.dtype) if form.operand is None else form.operand
        if form.gated:
            activated = gated_forward(input, up, seed, form.name, form.p)
        else:
            activated = pointwise_forward(input, input_bias, None, seed, form.name, form.p)
        keep = ctx.needs_input_grad[3] and not form.recompute
        ctx.save_for_backward(input, input_bias, up, weight, seed, activated if keep else None)
        return linear_product(activated, weight, cast(bias, input.dtype)).detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("feed-forward")
        input, input_bias, up, weight, seed, activated = ctx.saved_tensors
        needs_input, needs_input_bias, _, needs_weight, needs_bias = ctx.needs_input_grad[:5]
        recompute = needs_weight and activated is None
        grad_activated = input_gradient(grad_out, weight, grad_out.dtype)
        grad_input: Tensor | None
        grad_input_bias = grad_up = None
        if not ctx.gated:
            grad_input, grad_input_bias, recomputed = pointwise_backward(
                grad_activated, input=input, bias=input_bias, seed=seed, activation=ctx.activation, p=ctx.p,
                input_dtype=input.dtype if needs_input else None,
                bias_dtype=input_bias.dtype if needs_input_bias else None,
                out_dtype=input.dtype if recompute else None,
            )  # fmt: skip
        else:
            grad_input, grad_up, recomputed = gated_backward(
                grad_activated, input, up, seed, ctx.activation, ctx.p, recompute
            )
        if recomputed is not None:
            activated = recomputed
        grad_weight = weight_gradient(grad_out, activated, weight, ctx.weight_dtype) if needs_weight else None
        grad_bias = column_sums(grad_out, ctx.bias_dtype) if needs_bias else None
        return grad_input, grad_input_bias, grad_up, grad_weight, grad_bias, None, None
