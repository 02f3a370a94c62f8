"""The depthwise convolution's operators and their Function."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


def _images(like: Tensor, rows_gained: int, columns_gained: int, dtype: torch.dtype) -> Tensor:
    batch, channels, height, width = like.shape
    shape = batch, channels, height + rows_gained, width + columns_gained
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


@operator()
def depthwise_forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, row_padding: int, column_padding: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The result, and the filters as the kernels read them: fp32 `[window, window, channels]`."""
    channels, _, _, window = weight.shape
    out = _images(input, 2 * row_padding - window + 1, 2 * column_padding - window + 1, dtype)
    return out, input.new_empty(size=(window, window, channels), dtype=torch.float32)


@operator()
def depthwise_backward_input(
    grad_out: Tensor, taps: Tensor, addend: Tensor | None, row_padding: int, column_padding: int, dtype: torch.dtype
) -> Tensor:
    """The input's gradient, plus `addend`."""
    reach = taps.shape[0] - 1
    return _images(grad_out, reach - 2 * row_padding, reach - 2 * column_padding, dtype)


@operator()
def depthwise_backward_weight(
    grad_out: Tensor, input: Tensor, weight: Tensor, row_padding: int, column_padding: int, bias: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the weight, in its layout, and of a bias of that dtype."""
    return torch.empty_like(weight), allocate_like(weight, bias, weight.shape[:1])


class DepthwiseConv(Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_padding: int,
        column_padding: int,
        dtype: torch.dtype,
        passthrough: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, taps = depthwise_forward(input, weight, bias, row_padding, column_padding, dtype)
        trains = weight.requires_grad or (bias is not None and bias.requires_grad)
        ctx.save_for_backward(input if trains else None, weight, taps)
        ctx.padding, ctx.input_dtype, ctx.bias_dtype = (row_padding, column_padding), input.dtype, dtype_of(bias)
        ctx.set_materialize_grads(False)
        return (out, input.view_as(input)) if passthrough else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_passed: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("depthwise convolution")
        grad_input, grad_weight, grad_bias = grad_passed, None, None
        if grad_out is not None:
            input, weight, taps = ctx.saved_tensors
            grad_out = grad_out.contiguous(memory_format=torch.channels_last)
            padding: tuple[int, int] = ctx.padding
            if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
                grad_weight, grad_bias = depthwise_backward_weight(grad_out, input, weight, *padding, ctx.bias_dtype)
            if ctx.needs_input_grad[0]:
                grad_input = depthwise_backward_input(grad_out, taps, grad_passed, *padding, ctx.input_dtype)
        return grad_input, grad_weight, grad_bias, None, None, None, None
