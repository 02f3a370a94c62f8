"""A mixture's experts. Weights are `[experts, out, in]`, and products run in `dtype`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchweld._accelerate.steps.fp8 import as_copies
from torchweld._accelerate.steps.marks import token_wise
from torchweld._core.precision import cast
from torchweld._ops.dense.experts.api import check_ids, run_experts, run_groups
from torchweld._ops.dense.experts.reference import Gate


@token_wise("input", "experts", "weights")
def routed_experts(
    input: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor | None,
    gate: tuple[str, bool, float, float | None, float],
    dtype: torch.dtype,
    fp8: bool = False,
    gate_up_copies: Sequence[Tensor] | None = None,
    down_copies: Sequence[Tensor] | None = None,
) -> Tensor:
    copies = (as_copies(gate_up_copies), as_copies(down_copies)) if fp8 else None
    return run_experts(
        input, gate_up_weight, down_weight, experts, weights, gate_up_bias, down_bias, Gate(*gate), dtype, copies
    )


def _sorted_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's choice, and where each expert's rows end."""
    ids, choices = experts.flatten().sort(stable=True)
    return choices, torch.searchsorted(ids, torch.arange(count, device=ids.device, dtype=ids.dtype), right=True)


def experts_up(input: Tensor, experts: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The first product alone, for a gate that the kernels do not have. Its rows are sorted by expert."""
    check_ids(experts, len(weight))
    choices, offsets = _sorted_choices(experts, len(weight))
    return run_groups(cast(input, dtype)[choices // experts.shape[1]], weight, offsets, bias, dtype)


def experts_down(
    hidden: Tensor, experts: Tensor, weights: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The rest, after such a gate."""
    choices, offsets = _sorted_choices(experts, len(weight))
    rows = run_groups(hidden, weight, offsets, bias, dtype)
    by_token = torch.empty_like(rows).index_copy_(0, choices, rows).unflatten(0, experts.shape)
    return cast((by_token * weights[:, :, None]).sum(1), dtype)
