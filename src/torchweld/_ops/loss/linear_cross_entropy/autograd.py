"""The linear cross entropy operator and its Function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._core.products import product
from torchweld._core.versions import backward_keeps_graph
from torchweld._ops.loss.linear_cross_entropy.reference import chunk_rows, padded_classes


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    softcap: float
    z_loss: float


@operator()
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    *,
    grad_losses: Tensor | None = None,
    dtype: torch.dtype,
    input_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
    logits_dtype: torch.dtype | None = None,
    ignore_index: int,
    smoothing: float,
    softcap: float,
    z_loss: float,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Each row's loss from products in `dtype`, and under `grad_losses` each gradient that is given a dtype.

    The logits' has `padded_classes` columns, and is only for an input of one chunk.
    """
    return (
        input.new_empty(input.shape[:1], dtype=torch.float32),
        allocate_like(input, input_dtype),
        allocate_like(linear_weight, weight_dtype),
        allocate_like(linear_weight, bias_dtype, linear_weight.shape[:1]),
        allocate_like(input, logits_dtype, (input.shape[0], padded_classes(linear_weight.shape[0]))),
    )


def _evaluate(
    tensors: Sequence[Any], dtype: torch.dtype, options: Options, grad_losses: Tensor | None, grad_dtypes: Sequence[Any]
) -> tuple[Any, ...]:
    input, linear_weight, linear_bias, target, weight = tensors
    input_dtype, weight_dtype, bias_dtype, logits_dtype = grad_dtypes
    return linear_cross_entropy(
        input, linear_weight, linear_bias, target, weight, grad_losses=grad_losses, dtype=dtype,
        input_dtype=input_dtype, weight_dtype=weight_dtype, bias_dtype=bias_dtype, logits_dtype=logits_dtype,
        ignore_index=options.ignore_index, smoothing=options.smoothing, softcap=options.softcap, z_loss=options.z_loss,
    )  # fmt: skip


def _has_few_rows(input: Tensor, classes: int, dtype: torch.dtype) -> bool:
    """Whether the logits are much smaller than the weight. A compiled graph must not depend on the count of rows."""
    if torch.compiler.is_compiling():
        return False
    rows, width = input.shape
    return 0 < 2 * rows <= width and chunk_rows(rows, padded_classes(classes), dtype.itemsize) == rows


class LinearCrossEntropy(Function):
    """The sum of the rows' losses over `divisor`, or with no divisor the losses themselves."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        divisor: Tensor | None,
        dtype: torch.dtype,
        options: Options,
        differentiated: bool,
    ) -> Tensor:
        tensors = input, linear_weight, linear_bias, target, weight
        own = input.dtype, linear_weight.dtype, dtype_of(linear_bias)
        ctx.dtypes = [own[index] if differentiated and ctx.needs_input_grad[index] else None for index in range(3)]
        ctx.dtype, ctx.options, ctx.reduced = dtype, options, divisor is not None
        if divisor is None:
            ctx.save_for_backward(*tensors)
            return _evaluate(tensors, dtype, options, grad_losses=None, grad_dtypes=[None] * 4)[0]
        ctx.classes = linear_weight.shape[0]
        # Backward scales what is kept. With few rows, the logits' gradient is the cheaper one to keep and scale.
        defers = ctx.dtypes[1] is not None and _has_few_rows(input, ctx.classes, dtype)
        early = ctx.dtypes[0], None if defers else ctx.dtypes[1], ctx.dtypes[2], dtype if defers else None
        # fp16 could not hold the gradients before the loss scale arrives.
        kept = [torch.float32 if wanted == torch.float16 else wanted for wanted in early]
        upstream = torch.where(divisor == 0, 0.0, 1 / divisor).expand(input.shape[0])
        losses, *grads = _evaluate(tensors, dtype, options, upstream, kept)
        ctx.save_for_backward(*grads, input if defers else None)
        return losses.sum() / divisor

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear_cross_entropy")
        if ctx.reduced:
            *early, grad_logits, input = ctx.saved_tensors
            grads = [
                None if grad is None else _scaled(grad, grad_loss, dtype)
                for grad, dtype in zip(early, ctx.dtypes, strict=True)
            ]
            if grad_logits is not None:
                grad_logits = _scaled(grad_logits, grad_loss, ctx.dtype)[:, : ctx.classes]
                grads[1] = product(grad_logits.t(), input.to(ctx.dtype), ctx.dtypes[1])
        else:
            _, *grads, _ = _evaluate(ctx.saved_tensors, ctx.dtype, ctx.options, grad_loss, [*ctx.dtypes, None])
        return *grads, None, None, None, None, None, None


@operator()
def scale(values: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`values * factor` for an fp32 scalar, which torch would first round to the dtype of `values`."""
    return values.new_empty(values.shape, dtype=dtype)


@operator(mutates=("values",))
def scale_in_place(values: Tensor, factor: Tensor) -> None:
    """It touches nothing if the factor is 1, as it mostly is."""


def _scaled(saved: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling() or backward_keeps_graph() or saved.dtype != dtype or not saved.is_contiguous():
        return scale(saved, factor, dtype)
    scale_in_place(saved, factor)
    return saved
