"""The record of one whole training step, and a contender's step ready to run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from torchweld._bench.benchmark import OURS

# "shallow" has the real widths, with few layers and a small batch. "tiny" runs on a CPU in a moment.
Size = Literal["full", "shallow", "tiny"]
UNCAPTURED = f"{OURS}-uncaptured"  # Ours, with no CUDA graphs and no packing.
BACKEND = f"{OURS}-backend"  # The `compile` peer, with our backend in place of Inductor's.


@dataclasses.dataclass(frozen=True)
class Step:
    """
    Attributes:
        train: Forward, backward, clipping and update on one batch. Returns the loss. Its first call converts the model.
        forward: The forward alone.
    """

    model: torch.nn.Module
    batches: Sequence[Any]
    train: Callable[[Any], Tensor]
    forward: Callable[[Any], Tensor]

    def epoch(self) -> None:
        """One step on each batch."""
        for batch in self.batches:
            self.train(batch)


class StepCase(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def work(self) -> str: ...

    def contenders(self) -> list[str]:
        """Ours, then every peer that is installed."""

    def step(self, contender: str, device: torch.device, size: Size = "full") -> Step:
        """Builds the contender's model, optimizer and batches. All contenders get the same weights and batches."""

    def check(self, device: torch.device, size: Size = "shallow") -> None:
        """Raises AssertionError if our result is wrong."""


def has_backend() -> bool:
    return OURS in torch.compiler.list_backends(exclude_tags=())
