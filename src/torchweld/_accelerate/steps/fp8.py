"""Linear layers in FP8."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchweld._accelerate.steps.marks import outside_graphs, token_wise
from torchweld._core.backend import use_kernels
from torchweld._ops.dense.fp8 import api
from torchweld._ops.dense.fp8.autograd import ActivationForm, NormForm
from torchweld._ops.dense.fp8.copies import Copies, kept_copies


@functools.cache
def _no_copies(device: torch.device) -> Copies:
    with torch.inference_mode(False), _disable_current_modes():  # A fake tensor must not be cached.
        return Copies(*[torch.empty(0, device=device)] * len(Copies._fields))


@outside_graphs
def weight_copies(stacks: Sequence[tuple[Sequence[Tensor], bool]]) -> list[Tensor]:
    """The fields of each stack's `Copies`, end to end; empty tensors where it has none. The layers' steps fill them."""
    found = (use_kernels(weights[0]) and kept_copies(weights, transposed) for weights, transposed in stacks)
    return [tensor for copies in found for tensor in copies or _no_copies(stacks[0][0][0].device)]


def as_copies(fields: Sequence[Tensor] | None) -> Copies | None:
    return Copies(*fields) if fields is not None and fields[0].numel() else None


@token_wise("input", "residual")
def fp8_layers(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    widths: Sequence[int],
    dtype: torch.dtype,
    one_product: bool,
    returns_input: bool,
    keeps_input: bool,
    residual: Tensor | None = None,
    norm: dict[str, Any] | None = None,
    last: dict[str, Any] | None = None,
    p: tuple[float, float] | None = None,
    copies: Any = None,
    last_copies: Any = None,
) -> Sequence[Tensor]:
    """See `api.layers`. If there is dropout, `p` holds the rates before the norm and after the activation."""
    before = after = None
    norm_p, activation_p = p or (0.0, 0.0)
    if norm is not None:
        form = NormForm(norm["eps"], norm["center"], norm_p, norm["unit_offset"], norm["shares_gradient"])
        before = api.Norm(form, norm["weight"], norm["bias"], residual, norm["input_bias"])
    if last is not None:
        after = api.Last(ActivationForm(last["activation"], last["gated"], activation_p), last["weight"], last["bias"])
    return api.layers(
        input, weights, biases, dtype, widths=widths, norm=before, last=after, one_product=one_product,
        returns_input=returns_input, keeps_input=keeps_input, copies=(as_copies(copies), as_copies(last_copies)),
    )  # fmt: skip
