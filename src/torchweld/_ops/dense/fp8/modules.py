"""FP8 for modules that hold their own `torch.nn.Linear` layers and never call them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torchweld._core.backend import use_kernels
from torchweld._core.precision import autocast_dtype
from torchweld._core.versions import constant_under_compile
from torchweld._ops.dense.fp8 import api
from torchweld._ops.dense.fp8.autograd import ActivationForm, NormForm
from torchweld._ops.dense.fp8.copies import is_sharded, kept_copies
from torchweld._ops.dense.linear.steps import project
from torchweld._ops.dense.pointwise.api import bias_activation


@constant_under_compile
def warn_declined(what: str, inputs: int, outputs: int, reason: str, device: torch.device) -> None:
    if not api.warn_without_fp8(device):
        api.warn_once(f"torchweld runs {what} from {inputs} to {outputs} features without FP8, because {reason}")


def takes_fp8(input: Tensor, weight: Tensor, quietly: bool = False) -> bool:
    outputs, inputs = map(int, weight.shape)
    reason = api.why_not(input.device, input.dtype, inputs, (outputs,))
    if reason is not None and not quietly:
        warn_declined("a layer", inputs, outputs, reason, input.device)
    return reason is None


def layer_norm_of(
    norm: torch.nn.LayerNorm, residual: Tensor | None = None, input_bias: Tensor | None = None, p: float = 0.0
) -> api.Norm:
    return api.Norm(NormForm(norm.eps, True, p, shares_gradient=True), norm.weight, norm.bias, residual, input_bias)


def may_keep_copies(owner: Module, input: Tensor) -> bool:
    return not torch.compiler.is_compiling() and use_kernels(input) and not is_sharded(owner)


def fp8_linear(
    owner: Module, input: Tensor, weight: Tensor, bias: Tensor | None, last: api.Last | None = None, **options: Any
) -> tuple[Tensor, ...]:
    """`api.layers` for one of the owner's layers, in autocast's dtype, with copies of the weights where they pay."""
    copies: Any = None, None
    if may_keep_copies(owner, input):
        copies = kept_copies([weight]), None if last is None else kept_copies([last.weight])
    dtype = autocast_dtype(input) or input.dtype
    return api.layers(input, [weight], [bias], dtype, last=last, copies=copies, **options)


def fp8_mlp(
    owner: Module,
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activation: str,
    activate_last: bool,
) -> Tensor:
    """Takes the layers two at a time where it can, so that the activation between them is written only in FP8."""
    takes, index = [takes_fp8(input, weight) for weight in weights], 0
    while index < len(weights):
        layer, last = (input, weights[index], biases[index]), None
        if takes[index : index + 2] == [True, True]:
            last = api.Last(ActivationForm(activation, False), weights[index + 1], biases[index + 1])
        input = fp8_linear(owner, *layer, last)[0] if takes[index] else project(*layer)
        index += 1 if last is None else 2
        if activation != "identity" and (index < len(weights) or activate_last):
            input = bias_activation(input, None, activation)
    return input
