"""The four stages of a norm over channels, and the Functions that join them.

The stages are apart so that statistics can be merged across ranks between them. Statistics are `[segments, groups]`: a
segment is the whole batch for batch norm, and one sample for group norm.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


class Form(NamedTuple):
    eps: float
    activation: str
    out_dtype: torch.dtype
    own_statistics: bool  # They were measured on this input, so its gradient goes through them too.


@operator(mutates=("running_mean", "running_var"))
def channel_moments(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    groups: int,
    per_sample: bool,
    momentum: float,
) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. The running statistics move toward them."""
    mean = input.new_empty(size=(input.shape[0] if per_sample else 1, groups), dtype=torch.float32)
    return mean, torch.empty_like(mean)


@operator()
def channel_apply(
    input: Tensor,
    *,
    residual: Tensor | None = None,
    keep: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float,
    activation: str,
    out_dtype: torch.dtype,
) -> Tensor:
    return torch.empty_like(input, dtype=out_dtype)


@operator()
def channel_reduce(
    grad_out: Tensor,
    input: Tensor,
    *,
    out: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float,
    activation: str = "identity",
    own_statistics: bool = False,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradient before the ReLU that gave `out`; the weight's and the bias's; and the means that the input's needs.

    Those are each group's means of the normalized values' gradient, alone and times those values.
    """
    channels = (input.shape[1],)
    return (
        None if out is None else torch.empty_like(input),
        allocate_like(input, weight_dtype, channels),
        allocate_like(input, bias_dtype, channels),
        input.new_empty(size=(2, *mean.shape), dtype=torch.float32) if own_statistics and mean is not None else None,
    )


@operator()
def channel_gradient(
    grad_out: Tensor,
    input: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    grad_means: Tensor | None = None,
    eps: float,
    activation: str = "identity",
) -> Tensor:
    return torch.empty_like(input)


@operator()
def channel_frozen_backward(
    grad_out: Tensor,
    *,
    out: Tensor | None = None,
    keep: Tensor | None = None,
    weight: Tensor | None = None,
    variance: Tensor | None = None,
    eps: float,
    wants_scaled: bool,
    wants_masked: bool,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradient before the ReLU that gave `out` and before `keep`: times the scale, alone, and summed."""
    like = grad_out if out is None else out
    return (
        torch.empty_like(like) if wants_scaled else None,
        torch.empty_like(like) if wants_masked else None,
        allocate_like(like, bias_dtype, like.shape[1:2]),
    )


def gapless(input: Tensor) -> Tensor:
    """The input with no gaps, and its channels first or last in memory."""
    if input.is_contiguous(memory_format=torch.channels_last):
        return input
    if input.is_contiguous() or input.stride(1) != 1:
        return input.contiguous()
    return input if input.movedim(1, -1).is_contiguous() else input.movedim(1, -1).contiguous().movedim(-1, 1)


def norm_gradients(
    ctx: Any, grad_out: Tensor, over_ranks: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor | None, ...]:
    """Of `ChannelNorm`'s input, residual, weight and bias. `over_ranks` turns a rank's means into everyone's."""
    refuse_double_backward("batch and group norm")
    out, input, weight, bias, mean, variance = ctx.saved_tensors
    needs_input, needs_residual, needs_weight, needs_bias = ctx.needs_input_grad[:4]
    eps, activation = ctx.form.eps, ctx.form.activation if out is None else "identity"
    needs_means = needs_input and ctx.form.own_statistics
    grad_input = grad_weight = grad_bias = grad_means = None
    if out is not None or needs_weight or needs_bias or needs_means:
        masked, grad_weight, grad_bias, grad_means = channel_reduce(
            grad_out, input, out=out, weight=weight, bias=bias, mean=mean, variance=variance, eps=eps,
            activation=activation, own_statistics=needs_means,
            weight_dtype=dtype_of(weight) if needs_weight else None, bias_dtype=dtype_of(bias) if needs_bias else None,
        )  # fmt: skip
        grad_out = grad_out if masked is None else masked
    if grad_means is not None and over_ranks is not None:
        grad_means = over_ranks(grad_means)
    if needs_input:
        grad_input = channel_gradient(
            grad_out, input, weight=weight, bias=bias, mean=mean, variance=variance, grad_means=grad_means,
            eps=eps, activation=activation,
        )  # fmt: skip
    return grad_input, grad_out if needs_residual else None, grad_weight, grad_bias


class ChannelNorm(Function):
    """`activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)`, on an input with no gaps."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        form: Form,
    ) -> Tensor:
        out = channel_apply(
            input, residual=residual, weight=weight, bias=bias, mean=mean, variance=variance,
            eps=form.eps, activation=form.activation, out_dtype=form.out_dtype,
        )  # fmt: skip
        # With no residual, backward finds the activation's slope from the input, which it reads anyway.
        needs_out = residual is not None and form.activation == "relu"
        ctx.save_for_backward(out if needs_out else None, input, weight, bias, mean, variance)
        ctx.form = form
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return *norm_gradients(ctx, grad_out), None, None, None


class FrozenNorm(Function):
    """`ChannelNorm` where the scale is a constant and the activation a ReLU or none. Backward needs no input."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        keep: Tensor | None,
        form: Form,
    ) -> Tensor:
        out = channel_apply(
            input, residual=residual, keep=keep, weight=weight, bias=bias, mean=mean, variance=variance,
            eps=form.eps, activation=form.activation, out_dtype=form.out_dtype,
        )  # fmt: skip
        rectified = form.activation == "relu"
        ctx.save_for_backward(out if rectified else None, None if rectified else keep, weight, variance)
        ctx.eps, ctx.bias_dtype = form.eps, dtype_of(bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("convolution and frozen norm")
        out, keep, weight, variance = ctx.saved_tensors
        needs_input, needs_residual, _, needs_bias = ctx.needs_input_grad[:4]
        wants_scaled = needs_input and (weight is not None or variance is not None)
        wants_masked = (out is not None or keep is not None) and (needs_residual or (needs_input and not wants_scaled))
        scaled = masked = grad_bias = None
        if wants_scaled or wants_masked or needs_bias:
            scaled, masked, grad_bias = channel_frozen_backward(
                gapless(grad_out) if out is None else grad_out, out=out, keep=keep, weight=weight, variance=variance,
                eps=ctx.eps, wants_scaled=wants_scaled, wants_masked=wants_masked,
                bias_dtype=ctx.bias_dtype if needs_bias else None,
            )  # fmt: skip
        masked = masked if wants_masked else grad_out
        grad_input = scaled if wants_scaled else masked if needs_input else None
        return grad_input, masked if needs_residual else None, None, grad_bias, None, None, None, None
