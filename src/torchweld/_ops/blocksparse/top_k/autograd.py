"""The operator and Function that keep each row's largest values."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.attention.softmax.autograd import softmax_backward
from torchweld._ops.dense.pointwise.autograd import pointwise_backward


@operator()
def keep_largest(input: Tensor, mode: str, k: int, factor: float) -> Tensor:
    """`mode` is "softmax", with a scale as `factor`; "rectified" or "rebased"; or "deviation", with a count of them."""
    return input.new_empty(input.shape)


class KeepLargest(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mode: str, k: int, factor: float) -> Tensor:
        out = keep_largest(input, mode, k, factor)
        ctx.save_for_backward(out)
        ctx.mode, ctx.factor = mode, factor
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("top-k and sparse ReLU")
        (out,) = ctx.saved_tensors
        if ctx.mode == "softmax":
            return softmax_backward(grad_out, out, None, ctx.factor, 0.0), None, None, None
        return pointwise_backward(grad_out, input=out, activation="relu", input_dtype=out.dtype)[0], None, None, None
