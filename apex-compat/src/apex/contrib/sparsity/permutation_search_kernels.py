"""The search for an order of input channels."""

from typing import Any

import torch

from torchweld._interop import check_choice
from torchweld.sparsity import search_permutation

_STRATEGIES = {"exhaustive": "exhaustive", "progressive channel swap": "swap"}


def accelerated_search_for_good_permutation(
    matrix_group: Any, options: dict[str, Any] | None = None, verbosity: int = 0
) -> list[int]:
    """The swap search runs until no exchange gains, so it reads no time limit or threshold."""
    options = {"strategy": "exhaustive", "stripe_group_size": 8, "escape_attempts": 100, **(options or {})}
    check_choice("strategy", options["strategy"], _STRATEGIES)
    strategy = _STRATEGIES[options["strategy"]]
    escapes = options["escape_attempts"] if strategy == "exhaustive" else 0
    matrix = torch.as_tensor(matrix_group)
    return search_permutation(matrix, strategy, group_size=options["stripe_group_size"], escapes=escapes).tolist()
