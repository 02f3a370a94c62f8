"""Linear layers with low-rank adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.steps.fp8 import as_copies
from torchweld._accelerate.steps.marks import token_wise
from torchweld._ops.dense.lora.api import adapted
from torchweld._ops.dense.lora.reference import Bundle, Plan

_Bundles = Sequence[tuple[Sequence[int], Sequence[float], torch.dtype]]


def _described(bundles: _Bundles, p: Sequence[float]) -> list[Bundle]:
    return [Bundle(layers, scales, p[at] if p else 0.0, dtype) for at, (layers, scales, dtype) in enumerate(bundles)]


@token_wise("input", "up")
def adapted_layers(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    factors: Sequence[Tensor],
    bundles: _Bundles,
    p: Sequence[float],
    up: Tensor | None = None,
    activation: str | None = None,
    passthrough: bool = False,
    operands: Any = None,
    fp8: bool = False,
    copies: Any = None,
) -> Sequence[Tensor]:
    """`project` with adapters. With an activation, a single layer takes `gate(input, up)`, which is not kept.

    Args:
        factors: For one bundle after another, its A's and then its B's.
        bundles: Each one's layers, scales and dtype. See `Bundle`.
        p: Each bundle's dropout. It is empty if none has any.
    """
    plan = Plan(dtype, _described(bundles, p), activation, operands, passthrough, fp8, as_copies(copies))
    return adapted(input, up, plan, (*weights, *biases, *factors))
