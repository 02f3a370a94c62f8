"""The norm operators, and the one Function that joins them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


class Form(NamedTuple):
    """All that selects a form of the norm, besides which tensors are given.

    Attributes:
        unit_offset: The gain is `1 + weight`.
        copy_dtype: Also return the output in this dtype, last.
        shares_gradient: The input and the residual may get one tensor as their gradient, if the two are equal.
    """

    dims: int
    eps: float
    center: bool
    p: float
    out_dtype: torch.dtype
    sum_dtype: torch.dtype
    return_sum: bool
    memory_efficient: bool
    unit_offset: bool = False
    copy_dtype: torch.dtype | None = None
    shares_gradient: bool = False


@operator()
def norm_forward(
    input: Tensor,
    *,
    input_bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    seed: Tensor | None = None,
    dims: int,
    eps: float,
    center: bool,
    p: float = 0.0,
    unit_offset: bool = False,
    out_dtype: torch.dtype,
    sum_dtype: torch.dtype | None = None,
    copy_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
    """The output, the sum that was normalized, each row's mean and rstd, and a copy of the output.

    The sum and the copy are made only if they have a dtype.
    """
    statistics = input.new_empty(*input.shape[:-dims], 2, dtype=torch.float32)
    out = torch.empty_like(input, dtype=out_dtype, memory_format=torch.contiguous_format)
    return out, allocate_like(input, sum_dtype), statistics, allocate_like(input, copy_dtype)


@operator()
def norm_backward(
    grad_out: Tensor,
    saved: Tensor,
    statistics: Tensor,
    *,
    grad_sum: Tensor | None = None,
    grad_copy: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    seed: Tensor | None = None,
    dims: int,
    center: bool,
    p: float = 0.0,
    saved_is_output: bool = False,
    unit_offset: bool = False,
    input_dtype: torch.dtype | None = None,
    input_bias_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_dtype: torch.dtype | None = None,
    bias_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The gradient of each argument that is given a dtype."""
    features = saved.shape[-dims:]
    return (
        allocate_like(saved, input_dtype),
        allocate_like(saved, input_bias_dtype, features),
        allocate_like(saved, residual_dtype),
        allocate_like(saved, weight_dtype, features),
        allocate_like(saved, bias_dtype, features),
    )


class Norm(Function):
    """`norm(residual + dropout(input + input_bias))`. With no residual, the returned sum is the input itself."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        input_bias: Tensor | None,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        seed: Tensor | None,
        form: Form,
    ) -> Tensor | tuple[Tensor, ...]:
        stores_sum = residual is not None and (form.return_sum or not form.memory_efficient)
        out, total, statistics, copy = norm_forward(
            input, input_bias=input_bias, residual=residual, weight=weight, bias=bias, seed=seed,
            dims=form.dims, eps=form.eps, center=form.center, p=form.p, unit_offset=form.unit_offset,
            out_dtype=form.out_dtype, sum_dtype=form.sum_dtype if stores_sum else None, copy_dtype=form.copy_dtype,
        )  # fmt: skip
        if form.memory_efficient:
            ctx.save_for_backward(out, statistics, weight, bias, seed)
        else:
            ctx.save_for_backward(input if total is None else total, statistics, weight, None, seed)
        ctx.form = form
        ctx.dtypes = input.dtype, dtype_of(input_bias), dtype_of(residual), dtype_of(weight), dtype_of(bias)
        if form.return_sum:
            total = input.view_as(input) if total is None else total
            return (out, total) if copy is None else (out, total, copy)
        return out if copy is None else (out, copy)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("norm")
        form: Form = ctx.form
        saved, statistics, weight, bias, seed = ctx.saved_tensors
        dtypes = [dtype if needed else None for dtype, needed in zip(ctx.dtypes, ctx.needs_input_grad, strict=False)]
        shared = form.shares_gradient and seed is None and dtypes[0] == dtypes[2]
        grad_input, grad_input_bias, grad_residual, grad_weight, grad_bias = norm_backward(
            grad_out, saved, statistics, grad_sum=others[0] if form.return_sum else None,
            grad_copy=None if form.copy_dtype is None else others[-1], weight=weight, bias=bias, seed=seed,
            dims=form.dims, center=form.center, p=form.p, saved_is_output=form.memory_efficient,
            unit_offset=form.unit_offset, input_dtype=dtypes[0], input_bias_dtype=dtypes[1],
            residual_dtype=None if shared else dtypes[2], weight_dtype=dtypes[3], bias_dtype=dtypes[4],
        )  # fmt: skip
        return grad_input, grad_input_bias, grad_input if shared else grad_residual, grad_weight, grad_bias, None, None
