"""Linear layers. `operands` are their weights and biases as the products take them, from `cast_weights`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.steps.marks import token_wise
from torchweld._core.backend import use_kernels
from torchweld._core.precision import cast
from torchweld._core.products import linear_product
from torchweld._core.random import draw_seed
from torchweld._ops.dense.linear import reference
from torchweld._ops.dense.linear.autograd import ActivateLinear
from torchweld._ops.dense.linear.projections import Plan, Projections


def cast_weights(groups: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> list[Tensor]:
    """Each group's tensors in `dtype`, end to end along their first dimension. One launch copies them all."""
    if torch.compiler.is_compiling():
        return [(torch.cat(list(group)) if len(group) > 1 else group[0]).detach().to(dtype) for group in groups]
    results: list[Tensor] = []
    targets: list[Tensor] = []
    with torch.no_grad():
        for group in groups:
            if len(group) == 1:
                results.append(torch.empty_like(group[0], dtype=dtype))
                targets.append(results[-1])
            else:
                rows = [tensor.shape[0] for tensor in group]
                results.append(group[0].new_empty(size=(sum(rows), *group[0].shape[1:]), dtype=dtype))
                targets += results[-1].split_with_sizes(rows)
        torch._foreach_copy_(targets, [tensor for group in groups for tensor in group])
    return results


@token_wise("input")
def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    relu: bool = False,
    operands: Any = None,
) -> Tensor:
    if bias is None and not relu and input.dtype == weight.dtype == dtype:
        return linear_product(input, weight, None)  # Torch's own backward does as well, with less Python.
    if not use_kernels(input):
        return reference.linear(input, weight, bias, dtype, relu, None)
    return Projections.apply(input, Plan(dtype, (weight.shape[0],), operands, relu), weight, bias)[0]


@token_wise("input")
def project(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    widths: Sequence[int],
    dtype: torch.dtype,
    relu: bool = False,
    one_product: bool = False,
    passthrough: bool = False,
    operands: Any = None,
) -> Sequence[Tensor]:
    """The results of several layers on one input, or the parts of one layer's result. See `Projections`."""
    if use_kernels(input):
        return Projections.apply(
            input, Plan(dtype, widths, operands, relu, one_product, passthrough), *weights, *biases
        )
    layers = zip(weights, biases, strict=True)
    results = [reference.linear(input, weight, bias, dtype, relu, None) for weight, bias in layers]
    return *(results if len(results) == len(widths) else results[0].split(list(widths), -1)), input


@token_wise("input", "up")
def gated_linear(
    input: Tensor,
    up: Tensor | None,
    activation: str,
    p: float,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    operands: Any = None,
) -> Tensor:
    """`linear(gate(input, up))`. The gated values are not kept: backward writes them again in a pass that it makes."""
    seed = draw_seed(input.device) if p else None
    run: Any = ActivateLinear.apply if use_kernels(input) else reference.activate_linear
    form = reference.Activation(activation, p, recompute=True, gated=True, operand=operands and operands[0][0])
    return run(cast(input, dtype), None, cast(up, dtype), weight, bias, seed, form)
