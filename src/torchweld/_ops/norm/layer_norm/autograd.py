"""The norm operators, and the one Function that joins them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward


class Form(NamedTuple):
    """All that selects a form of the norm, besides which tensors are given."""

    dims: int
    eps: float
    center: bool
    p: float
    out_dtype: torch.dtype
    sum_dtype: torch.dtype
    return_sum: bool
    memory_efficient: bool


@operator()
def norm_forward(
    input: Tensor,
    input_bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dims: int,
    eps: float,
    center: bool,
    p: float,
    out_dtype: torch.dtype,
    sum_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the sum that was normalized (if it has a dtype), and each row's mean and inverse deviation."""
    statistics = input.new_empty(*input.shape[:-dims], 2, dtype=torch.float32)
    out = torch.empty_like(input, dtype=out_dtype, memory_format=torch.contiguous_format)
    return out, allocate_like(input, sum_dtype), statistics


@operator()
def norm_backward(
    grad_out: Tensor,
    grad_sum: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dims: int,
    center: bool,
    p: float,
    saved_is_output: bool,
    input_dtype: torch.dtype | None,
    input_bias_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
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
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, total, statistics = norm_forward(
            input, input_bias, residual, weight, bias, seed, form.dims, form.eps, form.center, form.p, form.out_dtype,
            form.sum_dtype if residual is not None and (form.return_sum or not form.memory_efficient) else None,
        )  # fmt: skip
        if form.memory_efficient:
            ctx.save_for_backward(out, statistics, weight, bias, seed)
        else:
            ctx.save_for_backward(input if total is None else total, statistics, weight, None, seed)
        ctx.form = form
        ctx.dtypes = input.dtype, dtype_of(input_bias), dtype_of(residual), dtype_of(weight), dtype_of(bias)
        if form.return_sum:
            return out, input.view_as(input) if total is None else total
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("norm")
        form: Form = ctx.form
        saved, statistics, weight, bias, seed = ctx.saved_tensors
        dtypes = [dtype if ctx.needs_input_grad[index] else None for index, dtype in enumerate(ctx.dtypes)]
        grads = norm_backward(
            grad_out, grad_sum, saved, statistics, weight, bias, seed,
            form.dims, form.center, form.p, form.memory_efficient, *dtypes,
        )  # fmt: skip
        return *grads, None, None
