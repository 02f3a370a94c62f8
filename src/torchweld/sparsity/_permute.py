"""Reorders a model's channels for 2:4 pruning, without changing what the model computes."""

import dataclasses
import time
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from torchweld.sparsity._axes import Axes
from torchweld.sparsity._masks import Select, chosen_weights, kept_magnitude
from torchweld.sparsity._search import check_search, search_permutation


@dataclasses.dataclass(frozen=True)
class PermutationReport:
    """What `permute_channels` did. Print it for a summary.

    Attributes:
        permuted: The weights whose input channels were searched.
        pinned: Those whose order the model depends on.
        kept_before: The share of all these weights' magnitude that 1-D masks kept before.
        kept_after: The share that they keep now.
        search_seconds: The wall time of the searches, without tracing.
    """

    permuted: tuple[str, ...]
    pinned: tuple[str, ...]
    kept_before: float
    kept_after: float
    search_seconds: float

    def __str__(self) -> str:
        return (
            f"Permuted {len(self.permuted)} of {len(self.permuted) + len(self.pinned)} weights in "
            f"{self.search_seconds:.1f} s. Kept magnitude: {self.kept_before:.2%} before, {self.kept_after:.2%} after."
        )


def _trace_both_modes(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Axes:
    axes, modes = Axes(), {module: module.training for module in model.modules()}
    try:
        for training in (False, True):
            axes.trace(model.train(training), args, kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
    if unused := [name for name, param in model.named_parameters() if param not in axes.reached]:
        warnings.warn(f"the example does not reach {', '.join(unused)}: code that does may now differ", stacklevel=3)
    return axes


def _kept_share(weights: list[Tensor]) -> float:
    total = sum(weight.detach().abs().sum(dtype=torch.float64).item() for weight in weights)
    return sum(kept_magnitude(weight).item() for weight in weights) / total if total else 1.0


def permute_channels(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    select: Select | None = None,
    strategy: str = "exhaustive",
    group_size: int = 8,
    escapes: int = 0,
) -> PermutationReport:
    """Reorders channels in place so that `Pruner` keeps more. Call it before making an optimizer.

    Layers that read the same channels share one order, and all that produces those channels follows it.

    `strategy`, `group_size` and `escapes` are those of `search_permutation`.

    Args:
        model: It computes the same function afterwards.
        args: An example input, with which `torch.export` traces the model in training and in evaluation.
        kwargs: The example's keywords.
        select: Which weights will be pruned, as `Pruner` takes it.
    """
    names: dict[Tensor, str] = {weight: name for name, weight in chosen_weights(model, select).items()}
    check_search(max((weight.shape[1] for weight in names), default=0), strategy, group_size, escapes)
    sets = _trace_both_modes(model, args, kwargs).free_sets([*model.parameters(), *model.buffers()])
    before, start = _kept_share(list(names)), time.perf_counter()
    orders, permuted = [], set()
    with torch.no_grad():
        for axes in sets:
            if readers := [tensor for tensor, dim in axes if dim == 1 and tensor in names]:
                rows = [reader.movedim(1, -1).flatten(0, -2).to(readers[0].device, torch.float32) for reader in readers]
                order = search_permutation(torch.cat(rows), strategy, group_size=group_size, escapes=escapes)
                orders.append((axes, order.cpu()))
                permuted.update(readers)
        seconds = time.perf_counter() - start
        for axes, order in orders:  # Only now, so that a search that fails or is interrupted changes nothing.
            for tensor, dim in axes:
                tensor.copy_(tensor.index_select(dim, order.to(tensor.device)))
    moved, pinned = (
        tuple(name for weight, name in names.items() if (weight in permuted) == side) for side in (True, False)
    )
    return PermutationReport(moved, pinned, before, _kept_share(list(names)), seconds)
