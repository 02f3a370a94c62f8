"""What is observed while a step's Python runs, and the process's settings that a graph has built in."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_modules
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizers

from torchweld._core.backend import reference_is_forced, requested_backend
from torchweld._engine import observers
from torchweld._engine.optimizer import FusedOptimizer
from torchweld._engine.settings import Numbers

_HOOK_OWNERS = (torch_modules, torch_optimizers)
_GLOBAL_HOOKS = [
    hooks
    for owner in _HOOK_OWNERS
    for name, hooks in vars(owner).items()
    if name.startswith("_global_") and ("forward" in name or "backward" in name or "optimizer" in name)
    if isinstance(hooks, dict)
]


def global_hooks() -> list[tuple[Any, str]]:
    return [(hooks, "the global hooks") for hooks in _GLOBAL_HOOKS]


def modes(device_type: str) -> tuple[Any, ...]:
    """The switches that choose which kernels an op launches."""
    cuda = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return (
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(),
        torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type), torch.is_autocast_enabled("cpu"),
        torch.are_deterministic_algorithms_enabled(), cuda.matmul.fp32_precision, cudnn.conv.fp32_precision,
        cudnn.enabled, cudnn.deterministic, cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled(), requested_backend(), reference_is_forced(),
    )  # fmt: skip


def host_random_state() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


@contextlib.contextmanager
def detaching_leftovers(modules: list[Module]) -> Iterator[None]:
    """Detaches the attributes that the block computes anew, such as a weight under `torch.nn.utils.prune`.

    Each would pass its autograd graph on to the next step, and with it a tie to a stream that no capture may wait for.
    """
    before = [dict(vars(module)) for module in modules]
    yield
    for members, old in zip(map(vars, modules), before, strict=True):
        for name, value in members.items():
            if isinstance(value, Tensor) and value is not old.get(name) and value.grad_fn is not None:
                members[name] = value.detach()


@contextlib.contextmanager
def rehearsing_capture() -> Iterator[None]:
    """Has transformers take the path that it takes under capture, where it builds masks that it would otherwise skip.

    A warm-up on the other path would leave the layers to meet a new kind of input when nothing can be compiled for it.
    """
    utilities: Any = sys.modules.get("transformers.utils.import_utils")
    if (original := getattr(utilities, "is_cuda_stream_capturing", None)) is None:
        yield
        return
    utilities.is_cuda_stream_capturing = lambda: True
    try:
        yield
    finally:
        utilities.is_cuda_stream_capturing = original


class Steps:
    """The optimizers that step while it is watching, found through torch's global hook and through our engine.

    Attributes:
        numbers: For each of our optimizers, the function that gave its kernels their hyperparameters.
        retuned: Whether an optimizer's hyperparameters changed in the middle of a capture.
    """

    def __init__(self, note_tensors: Callable[[Iterable[Tensor]], None] = lambda tensors: None) -> None:
        self.optimizers: dict[int, Optimizer] = {}
        self.numbers: dict[FusedOptimizer, Numbers] = {}
        self.retuned = False
        self.note_tensors = note_tensors

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch_optimizers.register_optimizer_step_pre_hook(self._before_step), observers.observing(self):
            yield

    @torch._disable_dynamo
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        # A compiled or fused step may read the gradients where no dispatch mode sees it.
        params = (param for group in optimizer.param_groups for param in group["params"])
        self.note_tensors(param.grad for param in params if param.grad is not None)

    def note_numbers(self, optimizer: Any, numbers: Numbers, changed: bool) -> None:
        self.optimizers[id(optimizer)], self.numbers[optimizer] = optimizer, numbers
        self.retuned |= changed


def refresh_numbers(numbers: dict[FusedOptimizer, Numbers]) -> None:
    """Writes the current hyperparameters where the kernels read them."""
    for optimizer, function in numbers.items():
        optimizer._settings.sync(optimizer.param_groups, function)
