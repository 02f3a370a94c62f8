"""What packing and CUDA graphs need to know of a step."""

from collections.abc import Callable
from typing import Any, TypeVar

_Step = TypeVar("_Step", bound=Callable[..., Any])


def token_wise(*names: str) -> Callable[[_Step], _Step]:
    """The step works along last dimensions only, so it may be given any selection of tokens.

    The named arguments have the tokens in their leading dimensions, or broadcast to them, and so does each result.
    """

    def mark(step: _Step) -> _Step:
        step.token_arguments = names  # type: ignore[attr-defined]
        return step

    return mark


def outside_graphs(step: _Step) -> _Step:
    """The step takes only weights, and runs as Python before each replay.

    Its results must stay at one address for as long as those weights do, and it brings them up to date in place.
    """
    step.runs_outside_graphs = True  # type: ignore[attr-defined]
    return step
