"""Linear layers with low-rank adapters: the choice of a path, and checks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchweld._core.backend import use_dot_kernels
from torchweld._core.checks import check_float, check_operand
from torchweld._core.random import draw_seed
from torchweld._ops.dense.lora import reference
from torchweld._ops.dense.lora.autograd import Adapted
from torchweld._ops.dense.lora.reference import Plan, sort_out


def _seeds(input: Tensor, plan: Plan) -> tuple[Tensor | None, ...]:
    return tuple([draw_seed(input.device) if bundle.p else None for bundle in plan.bundles])


def adapted(input: Tensor, up: Tensor | None, plan: Plan, params: Sequence[Any]) -> tuple[Tensor, ...]:
    """For each layer on this input, `linear(input) + scale * B(A(dropout(input)))`, summed over its adapters.

    `params` are in the order that `sort_out` gives. Their shapes are trusted: they come from a graph that torch has
    checked, or have passed `check_adapted`.
    """
    run: Any = Adapted.apply if use_dot_kernels(input, "LoRA") else reference.adapted
    return run(input, up, plan, _seeds(input, plan), *params)


def check_adapted(input: Tensor, up: Tensor | None, plan: Plan, params: Sequence[Any]) -> None:
    check_float("input", input)
    check_operand("up", up, input.shape, input)
    weights, biases, factors = sort_out(plan, params)
    width = input.shape[-1] // (2 if plan.activation is not None and up is None else 1)
    for weight, bias in zip(weights, biases, strict=True):
        check_operand("weight", weight, (weight.shape[0], width), input)
        check_operand("bias", bias, weight.shape[:1], input)
    for bundle, (a, b) in zip(plan.bundles, factors, strict=True):
        for index, layer in enumerate(bundle.layers):
            check_operand("A", a[index], (a[0].shape[0], width), input)
            check_operand("B", b[index], (weights[layer].shape[0], a[0].shape[0]), input)
