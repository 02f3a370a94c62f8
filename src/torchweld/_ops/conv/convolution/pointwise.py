"""A 1 x 1 convolution as a matrix product, inside which a residual's gradient can join the convolution's."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.modules import is_unobserved
from torchweld._core.precision import autocast_dtype
from torchweld._ops.dense.linear.projections import Plan, Projections


def is_pointwise(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)


def is_product(conv: Any, input: Tensor) -> bool:
    """Only in 16 bits: in fp32, convolutions take TF32 by default and matrix products do not."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or input.itemsize != 2 or not use_kernels(input):
        return False
    if not (input.requires_grad and torch.is_grad_enabled() and is_pointwise(conv) and is_unobserved(conv)):
        return False
    if input.dim() != 4 or input.shape[1] != conv.in_channels or input.device != conv.weight.device:
        return False
    return (autocast_dtype(input) or conv.weight.dtype) == input.dtype and input.movedim(1, -1).is_contiguous()


def convolve_with_passthrough(conv: Any, input: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and a view of the input whose gradient is overwritten. See `Projections`."""
    plan = Plan(input.dtype, (conv.out_channels,), passthrough=True)
    out, view = Projections.apply(input.movedim(1, -1), plan, conv.weight.flatten(1), conv.bias)
    return out.movedim(-1, 1), view.movedim(-1, 1)
