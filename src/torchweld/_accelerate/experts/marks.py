"""The two operators that stand for an experts module in a graph. They have shapes but no kernels, and never run."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES
from torchweld._core.checks import check_operand
from torchweld._core.precision import autocast_dtype
from torchweld._ops.dense.experts.api import check_routing

_LIBRARY = torch.library.Library("torchweld_experts", "DEF")
_LIBRARY.define("up(Tensor input, Tensor experts, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor")
_LIBRARY.define(
    "down(Tensor hidden, Tensor experts, Tensor weights, Tensor weight, Tensor? bias, ScalarType dtype) -> Tensor"
)
UP, DOWN = torch.ops.torchweld_experts.up.default, torch.ops.torchweld_experts.down.default


@torch.library.register_fake(UP, lib=_LIBRARY)
def _up(input: Tensor, experts: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return input.new_empty(experts.numel(), weight.shape[1], dtype=dtype)


@torch.library.register_fake(DOWN, lib=_LIBRARY)
def _down(
    hidden: Tensor, experts: Tensor, weights: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return hidden.new_empty(experts.shape[0], weight.shape[1], dtype=dtype)


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def projection(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The weight as `[experts, out, in]`, and the bias."""
    weight = getattr(module, name).transpose(1, 2) if module.is_transposed else getattr(module, name)
    return weight, getattr(module, f"{name}_bias") if module.has_bias else None


def own_gate(module: Any, projected: Tensor) -> Tensor:
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


def marked_forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """Models give the ids and the weights other names, so they are told apart by dtype."""
    experts, weights = (*routing, *named.values())
    if experts.is_floating_point() and named:
        experts, weights = weights, experts
    (first, first_bias), (second, second_bias) = (projection(module, name) for name in projection_names(module))
    # If one of these raises, the module runs as it is written.
    count, (_, width), rows, inner = module.num_experts, hidden_states.shape, first.shape[1], second.shape[2]
    check_routing(hidden_states, experts, weights)
    check_operand("the first weight", first, (count, rows, width), hidden_states)
    check_operand("the second weight", second, (count, width, inner), hidden_states)
    check_operand("the first bias", first_bias, (count, rows), hidden_states)
    check_operand("the second bias", second_bias, (count, width), hidden_states)
    if first.dtype != second.dtype or first.dtype not in KERNEL_DTYPES:
        raise TypeError("the experts' weights must have one dtype, for which there are kernels")
    dtype = first.dtype if first.dtype != torch.float32 else autocast_dtype(first) or first.dtype
    hidden = own_gate(module, UP(hidden_states, experts, first, first_bias, dtype))
    if hidden.shape != (experts.numel(), inner):
        raise ValueError("the experts' gate gives rows of the wrong width")
    return DOWN(hidden, experts, weights, second, second_bias, dtype).to(hidden_states.dtype)
