"""Finds all the kernels of a program's forward and backward at once, by running it on fake tensors.

Steps and launchers run under a `FakeTensorMode` then. One that caches a tensor must make it with that mode turned off.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchweld._core import builds
from torchweld._core.versions import start_triton

_INPUTS = Tensor, int, float, type(None)  # A rehearsal might change any other object.


@functools.cache
def _start_triton_once() -> None:
    builds.pool().submit(start_triton)


def start_triton_meanwhile() -> None:
    """It takes a second or two, and so does reading the first layer."""
    if torch.cuda.is_initialized():
        _start_triton_once()


def _fake_like(input: Any) -> Any:
    if not isinstance(input, Tensor):
        return input
    fake = torch.empty_strided(input.shape, input.stride(), dtype=input.dtype, device=input.device)
    fake.requires_grad_(input.requires_grad)
    return fake if input.is_leaf else fake.clone()


def _fake_mode() -> Any:
    from torch._functorch import config
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Mode(FakeTensorMode):
        _torchweld_passive = True  # Steps must go the way that they go without a mode.

        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.ops.aten.addmm.dtype_out:  # Torch has no working fake of it.
                return kwargs["out"]
            return super().dispatch(func, types, args, kwargs)

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return Mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextlib.contextmanager
def _lenient_fakes() -> Iterator[None]:
    """Launchers ask about alignment, so a fake tensor gets an address, as if its storage began at 0.

    Torch also logs a traceback for an op that it cannot fake, which here does no harm.
    """
    from torch._subclasses.fake_tensor import FakeTensor, log

    with (
        mock.patch.object(FakeTensor, "data_ptr", lambda fake: fake.storage_offset() * fake.itemsize),
        mock.patch.object(log, "disabled", True),
    ):
        yield


def rehearsal_of(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], None]:
    """The call as it would go now, and its backward. It touches no real tensor and draws no random number."""
    device = next(
        (input.device for input in inputs if isinstance(input, Tensor) and input.is_cuda), torch.device("cpu")
    )
    autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    needs_grad = torch.is_grad_enabled()

    def rehearse() -> None:
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            torch.autograd.set_multithreading_enabled(False),  # So that backward is part of the rehearsal.
            torch.autograd.set_detect_anomaly(False),  # It would blame our steps for having no values to check.
            _lenient_fakes(),
            _fake_mode(),
        ):
            fakes = list(map(_fake_like, inputs))
            with torch.set_grad_enabled(needs_grad), torch.autocast(device.type, *autocast, cache_enabled=False):
                results = tree_leaves(function(*fakes))
            if results := [result for result in results if isinstance(result, Tensor) and result.requires_grad]:
                torch.autograd.backward(results, list(map(torch.empty_like, results)))

    return rehearse


def rehearsed_at_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, whose first call compiles all its kernels side by side if it has to compile any."""
    has_run = False

    def run(*inputs: Any) -> Any:
        nonlocal has_run
        if has_run or not all(isinstance(input, _INPUTS) for input in inputs) or _is_capturing():
            return function(*inputs)
        has_run = True
        with builds.offering(rehearsal_of(function, inputs)):
            return function(*inputs)

    return run


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
