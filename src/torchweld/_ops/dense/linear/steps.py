"""The dense steps that layers are made of. Those layers check the arguments."""

from typing import Any

from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.library import distinct
from torchweld._core.precision import autocast_dtype, for_matmul
from torchweld._core.random import draw_seed
from torchweld._ops.dense.linear import reference
from torchweld._ops.dense.linear.autograd import ActivateLinear, Linear, ProjectHeads


def project(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False, main_grad: Tensor | None = None
) -> Tensor:
    run: Any = Linear.apply if use_kernels(input) else reference.linear
    return run(*distinct(input, weight, bias), autocast_dtype(input) or input.dtype, relu, main_grad)


def project_heads(input: Tensor, weight: Tensor, bias: Tensor | None, parts: int, heads: int) -> tuple[Tensor, ...]:
    """Projects `[A, B, width]` to `parts` tensors (query, key, value) of `[A, B, heads, head size]`."""
    input = for_matmul(input)
    run: Any = ProjectHeads.apply if use_kernels(input) else reference.project_heads
    return run(*distinct(input, weight, bias), parts, heads)


def activate_linear(
    input: Tensor,
    activation: str,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    input_bias: Tensor | None = None,
    p: float = 0.0,
    recompute: bool = False,
) -> Tensor:
    """`linear(dropout(activation(input + input_bias), p), weight, bias)`."""
    seed = draw_seed(input.device) if p > 0 else None
    run: Any = ActivateLinear.apply if use_kernels(input) else reference.activate_linear
    form = reference.Activation(activation, p, recompute, gated=False)
    return run(*distinct(for_matmul(input), input_bias, None, weight, bias), seed, form)
