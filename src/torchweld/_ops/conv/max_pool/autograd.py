"""The max pooling operators and their Function. The integers are the fields of a `Window`."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward
from torchweld._ops.conv.max_pool.reference import Window


def _images(like: Tensor, height: int, width: int, dtype: torch.dtype) -> Tensor:
    shape = like.shape[0], like.shape[1], height, width
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


@operator()
def max_pool_forward(
    input: Tensor, height: int, width: int, row_stride: int, column_stride: int, row_padding: int, column_padding: int
) -> tuple[Tensor, Tensor]:
    """The largest values, and the place of each in its window."""
    pooled = Window(height, width, row_stride, column_stride, row_padding, column_padding).pooled(*input.shape[2:])
    return _images(input, *pooled, input.dtype), _images(input, *pooled, torch.int8)


@operator()
def max_pool_backward(
    grad_out: Tensor,
    argmax: Tensor,
    *,
    input_height: int,
    input_width: int,
    height: int,
    width: int,
    row_stride: int,
    column_stride: int,
    row_padding: int,
    column_padding: int,
) -> Tensor:
    return _images(grad_out, input_height, input_width, grad_out.dtype)


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, window: Window) -> Tensor:
        out, argmax = max_pool_forward(input, *window)
        ctx.save_for_backward(argmax)
        ctx.height, ctx.width, ctx.window = input.shape[2], input.shape[3], window
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward("max pooling")
        (argmax,), window = ctx.saved_tensors, ctx.window
        grad_input = max_pool_backward(
            grad_out, argmax, input_height=ctx.height, input_width=ctx.width, height=window.height, width=window.width,
            row_stride=window.row_stride, column_stride=window.column_stride,
            row_padding=window.row_padding, column_padding=window.column_padding,
        )  # fmt: skip
        return grad_input, None
