"""Linear layers in FP8, and the rule for which layers gain by it. The callers check the arguments."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.cards import card_of
from torchweld._core.library import distinct
from torchweld._core.random import draw_seed
from torchweld._core.versions import constant_under_compile
from torchweld._ops.dense.fp8.autograd import ActivationForm, Form, Layers, NormForm
from torchweld._ops.dense.fp8.copies import Copies
from torchweld._ops.dense.fp8.formats import ALIGNMENT, WIDEST

# For each token, the products save time in proportion to `inputs * outputs` and the casts cost in proportion to
# `inputs + outputs`. On an H100, a lone square layer loses at width 1024 (a ratio of 512) and gains at 2048. Layers
# that absorb a norm or an activation have fewer casts to pay for.
BREAK_EVEN = 576


class Norm(NamedTuple):
    """`norm(residual + dropout(input + input_bias))`."""

    form: NormForm
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None = None
    input_bias: Tensor | None = None


class Last(NamedTuple):
    """An activation, and the layer after it."""

    form: ActivationForm
    weight: Tensor
    bias: Tensor | None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def warn_without_fp8(device: torch.device) -> bool:
    """Whether the card has no FP8, which is said once."""
    if not (card := card_of(device)).has_fp8:
        warn_once(f"torchweld runs without FP8, which needs an NVIDIA card of sm_89 or newer. This is a {card.name}")
    return not card.has_fp8


@constant_under_compile
def why_not(
    device: torch.device, dtype: torch.dtype, inputs: int, outputs: tuple[int, ...], break_even: int | None = None
) -> str | None:
    """Why layers on one input, with results of these widths, should not run in FP8; None if they should."""
    if not (card := card_of(device)).has_fp8:
        return f"the {card.name} has none"
    if dtype == torch.float64:
        return "it is in float64"
    break_even = BREAK_EVEN if break_even is None else break_even
    if inputs * sum(outputs) < break_even * (inputs + sum(outputs)) or not inputs or not all(outputs):
        return "it is too narrow to gain"
    if any(width % ALIGNMENT for width in (inputs, *outputs)):
        return f"its widths are not multiples of {ALIGNMENT}"
    return f"its input is wider than {WIDEST}" if inputs > WIDEST else None


def is_worth_stacking(outputs: int) -> bool:
    """Whether a layer should join others on its input in FP8, as a key's or a value's does."""
    return 5 * outputs >= BREAK_EVEN and outputs % ALIGNMENT == 0


def layers(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    *,
    widths: Sequence[int] | None = None,
    norm: Norm | None = None,
    last: Last | None = None,
    one_product: bool = False,
    returns_input: bool = False,
    keeps_input: bool = False,
    copies: tuple[Copies | None, Copies | None] = (None, None),
) -> tuple[Tensor, ...]:
    """The results of layers on one input or on its norm, or with `last`, the result of that layer. See `Form`.

    Args:
        keeps_input: Something else keeps the input for backward, so an FP8 copy would only add to it.
    """
    seeds = [draw_seed(input.device) if part is not None and part.form.p else None for part in (norm, last)]
    form = Form(
        dtype, widths or [weight.shape[0] for weight in weights], use_kernels(input),
        None if norm is None else norm.form, None if last is None else last.form, one_product, returns_input,
        not keeps_input and torch.is_grad_enabled(), copies,
    )  # fmt: skip
    before = (None,) * 4 if norm is None else (norm.input_bias, norm.residual, norm.weight, norm.bias)
    after = (None,) * 2 if last is None else (last.weight, last.bias)
    tensors = distinct(input, *before, *after, *weights, *biases)
    return Layers.apply(*tensors[:7], *seeds, form, *tensors[7:])
