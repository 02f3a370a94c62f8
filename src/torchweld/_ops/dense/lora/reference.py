"""Linear layers with low-rank adapters in plain torch, and the description of such layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.precision import cast
from torchweld._core.random import drop
from torchweld._ops.dense.fp8 import api as fp8
from torchweld._ops.dense.gated.reference import gated

# The kernels hold a whole rank in one tile. One of them is unrolled over a bundle's adapters.
HIGHEST_RANK, LARGEST_BUNDLE = 128, 4


def padded_rank(rank: int) -> int:
    return max(1 << (rank - 1).bit_length(), 16)


class Bundle(NamedTuple):
    """Adapters that share their launches. They have one rank and dtype, and no two are on one layer.

    Attributes:
        layers: The layer to whose result each adds.
        scales: The factor on each one's result.
        p: Dropout on their input. Each has its own mask.
        dtype: That of their products: the layers' own, or fp32.
    """

    layers: Sequence[int]
    scales: Sequence[float]
    p: float
    dtype: torch.dtype


class Plan(NamedTuple):
    """
    Attributes:
        dtype: That of the layers' products and results.
        activation: If there is one, there is a single layer, which takes `activation(input) * up`.
        operands: As in `Projections`.
        passthrough: As in `Projections`.
        fp8: The layers multiply in FP8, with these kept `copies` of their weights, if any. The adapters never do.
    """

    dtype: torch.dtype
    bundles: Sequence[Bundle]
    activation: str | None = None
    operands: Any = None
    passthrough: bool = False
    fp8: bool = False
    copies: Any = None

    @property
    def factors(self) -> int:
        return 2 * sum([len(bundle.layers) for bundle in self.bundles])


def by_bundle(plan: Plan, factors: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each bundle's A's and its B's, which lie in that order."""
    pairs, start = [], 0
    for bundle in plan.bundles:
        size = len(bundle.layers)
        pairs.append((factors[start : start + size], factors[start + size : start + 2 * size]))
        start += 2 * size
    return pairs


def sort_out(plan: Plan, params: Sequence[Any]) -> tuple[Any, Any, list[tuple[Any, Any]]]:
    """The layers' weights and their biases, which come first, and then the factors by bundle."""
    count = (len(params) - plan.factors) // 2
    return params[:count], params[count : 2 * count], by_bundle(plan, params[2 * count :])


def add_adapters(input: Tensor, plan: Plan, seeds: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    results, factors = list(tensors[: -plan.factors]), by_bundle(plan, tensors[-plan.factors :])
    with torch.autocast(input.device.type, enabled=False):
        for bundle, seed, (a, b) in zip(plan.bundles, seeds, factors, strict=True):
            inputs = cast(input, bundle.dtype).expand(len(a), *input.shape)
            if seed is not None:
                inputs = drop(inputs, seed, bundle.p, input.shape[-1])
            for index, (layer, scale) in enumerate(zip(bundle.layers, bundle.scales, strict=True)):
                hidden = F.linear(inputs[index], cast(a[index], bundle.dtype))
                results[layer] = results[layer].add(F.linear(hidden, cast(b[index], bundle.dtype)), alpha=scale)
    return tuple(cast(result, plan.dtype) for result in results)


def adapted(input: Tensor, up: Tensor | None, plan: Plan, seeds: Sequence[Any], *params: Any) -> tuple[Tensor, ...]:
    weights, biases, _ = sort_out(plan, params)
    with torch.autocast(input.device.type, enabled=False):
        rows = cast(input, plan.dtype)
        if plan.activation is not None:
            rows = gated(rows, cast(up, plan.dtype), None, plan.activation, 0.0)
        if plan.fp8:
            results = list(fp8.layers(rows, weights, biases, plan.dtype))
        else:
            layers = zip(weights, biases, strict=True)
            results = [F.linear(rows, cast(weight, plan.dtype), cast(bias, plan.dtype)) for weight, bias in layers]
    return *add_adapters(rows, plan, seeds, *results, *params[-plan.factors :]), *[input] * plan.passthrough
