"""Layer norm and RMSNorm, with the residual sum before them."""

import math
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.steps.layout import laid_out_as
from torchweld._accelerate.steps.marks import token_wise
from torchweld._core.backend import use_kernels
from torchweld._core.precision import upcast
from torchweld._core.random import draw_seed
from torchweld._ops.norm.layer_norm import reference
from torchweld._ops.norm.layer_norm.autograd import Form, Norm


@token_wise("input", "residual")
def norm(
    input: Tensor,
    dims: int,
    eps: float,
    center: bool,
    out_dtype: torch.dtype,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    unit_offset: bool = False,
    keeps_layout: bool = False,
    residual: Tensor | None = None,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    return_sum: bool = False,
    copy_dtype: torch.dtype | None = None,
    owns_residual_gradient: bool = False,
) -> tuple[Tensor, Any, Any]:
    """The norm of `residual + dropout(input + input_bias)`; that sum, if asked for; and the norm again in `copy_dtype`.

    Args:
        unit_offset: The gain is `1 + weight`.
        keeps_layout: The model wrote the norm with elementwise ops, whose result is laid out as their input is.
        owns_residual_gradient: The residual's gradient will be added to in place, so it must not be the input's too.
    """
    seed = draw_seed(input.device) if p else None
    sum_dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    total: Any
    if use_kernels(input):
        form = Form(
            dims, eps, center, p, out_dtype, sum_dtype, return_sum, False, unit_offset, copy_dtype,
            not owns_residual_gradient,
        )  # fmt: skip
        results = Norm.apply(input, input_bias, residual, weight, bias, seed, form)
        if return_sum or copy_dtype:
            out, total, copy = results[0], results[1], results[-1]
        else:
            out, total, copy = results, None, None
    else:
        width = math.prod(input.shape[-dims:])
        total = input if residual is None else reference.add(input, input_bias, residual, seed, p, width, sum_dtype)
        gain = 1 + upcast(weight) if unit_offset and weight is not None else weight
        out = reference.norm(total, gain, bias, dims, eps, center, out_dtype).contiguous()
        copy = out.to(copy_dtype or out_dtype)
    return laid_out_as(input, out) if keeps_layout and residual is None else out, total, copy
