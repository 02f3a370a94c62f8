"""The yardstick for FP8's accuracy, in plain torch: torchao's default recipe, with one exact scale for each tensor."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.experts.marks import own_gate, projection, projection_names
from torchweld._accelerate.patterns.fp8_choice import KIND
from torchweld._accelerate.report import acceleration_report


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    factor = torch.finfo(dtype).max / tensor.abs().max().float().clamp(min=1e-12)
    return (tensor.float() * factor).to(dtype).float() / factor


class _Tensorwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        ctx.operands = _rounded(input, torch.float8_e4m3fn), _rounded(weight, torch.float8_e4m3fn)
        return (ctx.operands[0] @ ctx.operands[1].t()).to(input.dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, Tensor]:
        grad, (input, weight) = _rounded(grad_out, torch.float8_e5m2), ctx.operands
        return grad @ weight, grad.flatten(0, -2).t() @ input.flatten(0, -2)


def tensorwise_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = _Tensorwise.apply(input, weight)
    return out if bias is None else out + bias


def loop_over_experts(
    linear: Callable[..., Tensor],
    input: Tensor,
    experts: Tensor,
    weights: Tensor,
    layers: Iterable[tuple[Tensor, Tensor | None]],
    gate: Callable[[Tensor], Tensor],
) -> Tensor:
    """With `tensorwise_linear`, each expert has its own scales. `layers` are the two stacks of weights and biases."""
    total = torch.zeros_like(input)
    stacks = [zip(weight, [None] * len(weight) if bias is None else bias, strict=True) for weight, bias in layers]
    for expert, (first, second) in enumerate(zip(*stacks, strict=True)):
        token, choice = torch.where(experts == expert)
        if len(token):
            rows = linear(gate(linear(input[token], *first)), *second) * weights[token, choice, None]
            total = total.index_add(0, token, rows.to(total.dtype))
    return total


def _experts_forward(module: Any, input: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    layers = [projection(module, name) for name in projection_names(module)]
    return loop_over_experts(tensorwise_linear, input, experts, weights, layers, functools.partial(own_gate, module))


def _forward(layer: Any, input: Tensor) -> Tensor:
    """A layer that is not torch's holds its weight transposed, as GPT-2's does."""
    return tensorwise_linear(
        input, layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.t(), layer.bias
    )


def fp8_layers_of(model: torch.nn.Module) -> set[str]:
    """The names of the linear layers and experts that ran in FP8 in an accelerated model's last call."""
    return {name for name, kinds in acceleration_report(model).fused.items() if KIND in kinds}


def use_tensorwise_recipe(model: torch.nn.Module, names: Iterable[str]) -> None:
    for layer in map(model.get_submodule, names):
        layer.forward = functools.partial(_experts_forward if hasattr(layer, "has_gate") else _forward, layer)
