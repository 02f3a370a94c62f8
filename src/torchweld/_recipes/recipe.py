"""What a recipe gives the training loop."""

import contextlib
import contextvars
import errno
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchweld._capture import CapturedStep
from torchweld._recipes import ranks

_REPLAYING = contextvars.ContextVar("replaying", default=True)


class InputError(Exception):
    """Something that the user gave cannot be used. The message is one line that says why."""


def is_out_of_host_memory(error: BaseException) -> bool:
    """Torch reports it as a plain `RuntimeError`."""
    signs = "DefaultCPUAllocator", "std::bad_alloc", "Cannot allocate memory"
    by_type = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return by_type or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs))


class Options(NamedTuple):
    """What the user chose, of the things that every recipe takes. None is the default."""

    size: str
    data: Path | None = None
    held_out: Path | None = None
    lr: float | None = None
    batch: int | None = None
    warmup: int | None = None
    steps: int | None = None
    is_resumed: bool = False
    fp8: bool = False

    def resumed(self, settings: dict[str, Any]) -> "Options":
        """What the user leaves out is as it was in the run with these `settings`."""
        lr, batch, warmup = (getattr(self, name) or settings.get(f"--{name}") for name in ("lr", "batch", "warmup"))
        return self._replace(lr=lr, batch=batch, warmup=warmup, is_resumed=True)

    def resized(self, size: Any) -> Any:
        chosen = {"peak_lr": self.lr, "batch": self.batch, "warmup_steps": self.warmup}
        return size._replace(**{field: value for field, value in chosen.items() if value is not None})

    def settings(self, size: Any) -> dict[str, Any]:
        """A default is None, as it is in a checkpoint from before the option."""
        pairs = {"--lr": (self.lr, size.peak_lr), "--batch": (self.batch, size.batch)}
        pairs["--warmup"] = self.warmup, size.warmup_steps
        changed = {option: None if value == default else value for option, (value, default) in pairs.items()}
        # Without a held-out file, part of the data is kept from training.
        return {"--size": self.size, **changed, "--held-out": self.held_out and "a file"}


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

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """Each figure by name."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The same at any count of ranks. Every rank must call it."""
        return {"model": self.model.state_dict(), "trainers": [trainer.state_dict() for trainer in self.trainers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        # A loss scaler comes last. Not every device has one, and any may continue another's run.
        for trainer, saved in zip(self.trainers, state["trainers"], strict=False):
            if saved:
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
    warmup_steps: int
    notes: list[str]  # For the user, about the data.
    settings: dict[str, Any]  # By option, what a resumed run must share.
    device: torch.device

    @property
    def units_per_pass(self) -> int | None:
        """How many the training data holds, if it ends."""

    @property
    def last_learning_step(self) -> int | None:
        """Where the schedule's rate reaches zero, if it does."""

    def learner(self, fused: bool) -> Learner: ...

    def batches(self, first_step: int) -> Iterator[Any]:
        """Without end, and the same for a step whichever step they start at."""

    def held_out(self) -> Iterable[Any]: ...
