"""What a recipe gives the training loop."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchweld._capture import CapturedStep
from torchweld._recipes import ranks

_REPLAYING = contextvars.ContextVar("replaying", default=True)


class InputError(Exception):
    """Something that the user gave cannot be used. The message is one line that says why."""


def can_replay(device: torch.device) -> bool:
    return device.type == "cuda" and ranks.count() == 1


def replayed(step: Callable[[Any], Tensor], device: torch.device) -> Callable[[Any], Tensor]:
    """As a CUDA graph where it can be, since Python takes longer to launch our step than the GPU takes to run it."""
    captured = CapturedStep(step, warmup=1) if can_replay(device) else step
    return lambda batch: captured(batch) if _REPLAYING.get() else step(batch)


@contextlib.contextmanager
def replaying(enabled: bool) -> Iterator[None]:
    """Turned off, a `replayed` step is launched from Python, as its plain-torch twin's is."""
    token = _REPLAYING.set(enabled)
    try:
        yield
    finally:
        _REPLAYING.reset(token)


class Learner:
    """A model and all that trains it: ours, or its plain-torch twin at torch's fastest ordinary settings."""

    model: torch.nn.Module
    trainers: Sequence[Any]  # Optimizers and loss scalers.

    def train_step(self, batch: Any, step: int) -> Tensor:
        """Takes the whole batch, and returns the weighed loss of this rank's part."""
        raise NotImplementedError

    def evaluate(self, batches: list[Any]) -> dict[str, float]:
        """Each figure by name."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The same at any count of ranks. Every rank must call it."""
        return {"model": self.model.state_dict(), "trainers": [trainer.state_dict() for trainer in self.trainers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for trainer, saved in zip(self.trainers, state["trainers"], strict=True):
            trainer.load_state_dict(saved)

    def resident_bytes(self) -> int:
        states = [list(getattr(trainer, "state", {}).values()) for trainer in self.trainers]
        return sum(
            tensor.nbytes for tensor in [*self.model.parameters(), *tree_leaves(states)] if torch.is_tensor(tensor)
        )


class Recipe(Protocol):
    title: str  # What is trained on what.
    unit: str  # What the speed counts.
    batch: int  # Samples a step, over all ranks.
    units_per_step: int
    steps: int  # By default.
    settings: dict[str, Any]  # By option, what a resumed run must share.
    device: torch.device

    def learner(self, fused: bool) -> Learner: ...

    def batches(self, first_step: int) -> Iterator[Any]:
        """Without end, and the same for a step whichever step they start at."""

    def held_out(self) -> list[Any]: ...
