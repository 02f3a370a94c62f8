"""Lookups in one table: checks, functions and modules."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_float, check_float_dtype, check_integers, check_operand
from torchweld._core.portable import recorded_as
from torchweld._engine.in_backward import updater_of
from torchweld._ops.embedding.lookup import portable
from torchweld._ops.embedding.lookup.autograd import Lookup, Route
from torchweld._ops.embedding.lookup.reference import Options


def check_lookup(input: Tensor, weight: Tensor, per_sample_weights: Tensor | None, mode: str) -> None:
    check_float("weight", weight)
    if weight.dim() != 2 or weight.shape[1] == 0:
        raise ValueError(f"weight must be [rows, width], got shape {tuple(weight.shape)}")
    check_integers("input", input, getattr(input, "shape", ()), weight.device)
    check_operand("per_sample_weights", per_sample_weights, input.shape, weight)
    if per_sample_weights is not None and mode != "sum":
        raise ValueError(f"with per_sample_weights, mode must be 'sum', got {mode!r}")


def check_offsets(offsets: Tensor, input: Tensor) -> None:
    check_integers("offsets", offsets, (getattr(offsets, "numel", int)(),), input.device)
    if input.dim() != 1:
        raise ValueError(f"with offsets, input must be a vector of ids, got shape {tuple(input.shape)}")


def routed(
    weight: Tensor, sparse: bool, by_frequency: bool = False, drops_gaps: bool = False
) -> tuple[Tensor, Tensor | None, Route]:
    """The weight and the anchor that a lookup's Function takes, and where its gradient goes."""
    if (updater := updater_of(weight)) is None:
        return weight, None, Route(sparse, by_frequency, None, drops_gaps)
    return weight.detach(), updater.anchor, Route(sparse, by_frequency, updater.handle)


def look_up(
    weight: Tensor,
    input: Tensor,
    offsets: Tensor | None,
    layout: Tensor | None,
    scales: Tensor | None,
    options: Options,
    sparse: bool,
    by_frequency: bool = False,
    drops_gaps: bool = False,
) -> Tensor:
    check_float_dtype("out_dtype", options.out_dtype)
    weight, anchor, route = routed(weight, sparse, by_frequency, drops_gaps)
    scales = None if scales is None else scales.reshape(-1)
    return Lookup.apply(weight, scales, anchor, input.reshape(-1), offsets, layout, options, route)


def _padding_row(padding_idx: int | None, weight: Tensor) -> int:
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise ValueError(f"padding_idx must be one of the {len(weight)} rows, got {padding_idx}")
    return -1 if padding_idx is None else padding_idx % len(weight)


def _renormalize(weight: Tensor, input: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input.contiguous(), max_norm, norm_type)


@recorded_as(portable.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding`. A row's dense gradient is summed in fp32, in a fixed order.

    Args:
        out_dtype: The output's dtype; by default the weight's.
    """
    check_lookup(input, weight, None, "take")
    options = Options(input.numel(), "take", _padding_row(padding_idx, weight), False, out_dtype or weight.dtype)
    _renormalize(weight, input, max_norm, norm_type)
    out = look_up(weight, input, None, None, None, options, sparse, scale_grad_by_freq)
    return out.view(*input.shape, weight.shape[1])


@recorded_as(portable.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.embedding_bag`. Bags and gradients are summed in fp32, in a fixed order.

    Args:
        out_dtype: The output's dtype; by default the weight's.
    """
    if isinstance(input, Tensor) and input.is_nested:
        jagged: Any = input
        input, offsets, include_last_offset = jagged.values(), jagged.offsets(), True
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    check_choice("mode", mode, ("sum", "mean", "max"))
    check_lookup(input, weight, per_sample_weights, mode)
    if mode == "max" and (sparse or scale_grad_by_freq):
        raise ValueError("with mode 'max', sparse and scale_grad_by_freq must be False")
    if offsets is not None:
        check_offsets(offsets, input)
        if not include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0] if offsets.shape[0] else 0)])
        if offsets.shape[0] == 0:
            raise ValueError("with include_last_offset, offsets must not be empty")
    elif input.dim() != 2:
        raise ValueError(f"input must be [bags, length], or a vector with offsets, got shape {tuple(input.shape)}")
    bags = input.shape[0] if offsets is None else offsets.shape[0] - 1
    options = Options(bags, mode, _padding_row(padding_idx, weight), False, out_dtype or weight.dtype)
    _renormalize(weight, input, max_norm, norm_type)
    return look_up(weight, input, offsets, None, per_sample_weights, options, sparse, scale_grad_by_freq)


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` on `embedding`, with torch's arguments and state."""

    def forward(self, input: Tensor) -> Tensor:
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on `embedding_bag`, with torch's arguments and state."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse,
            per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip
