"""Chooses between the Triton kernels and the plain-torch reference."""

import contextlib
import contextvars
import functools
import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from torchweld._core.cards import Card, card_of
from torchweld._core.portable import is_recording
from torchweld._core.versions import OLDEST_TRITON, constant_under_compile, environment_reader, triton_is_supported

BACKENDS = ("auto", "triton", "torch")
KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_REFERENCE_FORCED = contextvars.ContextVar("reference_forced", default=False)
reference_is_forced = _REFERENCE_FORCED.get
_read_backend = environment_reader("TORCHWELD_BACKEND")


@contextlib.contextmanager
def forcing_reference() -> Iterator[None]:
    """For checks of what an op computes, which should compile no kernel."""
    token = _REFERENCE_FORCED.set(True)
    try:
        yield
    finally:
        _REFERENCE_FORCED.reset(token)


def requested_backend() -> str:
    name = _read_backend() or "auto"
    if name not in BACKENDS:
        raise ValueError(f"TORCHWELD_BACKEND must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


def c_compiler() -> str | None:
    """The compiler with which Triton builds its launcher."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


@functools.cache
def interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def triton_problem() -> str | None:
    """Why Triton cannot run here, with the cure; None if it can."""
    oldest = ".".join(map(str, OLDEST_TRITON))
    try:
        import triton
    except ImportError:
        if torch.version.hip is not None:
            return "Triton is not installed. Reinstall torch's ROCm build, which brings its own"
        return f"Triton is not installed. On Linux, run: pip install 'triton>={oldest}'"
    if not triton_is_supported(triton.__version__):
        return f"Triton {triton.__version__} is too old. Run: pip install 'triton>={oldest}'"
    if interpreting():
        return None
    if c_compiler() is None:
        return "Triton needs a C compiler. Install gcc or clang (apt-get install gcc), or point CC at one"
    if not Path(sysconfig.get_paths()["include"], "Python.h").exists():
        return "Triton needs Python's headers. Install them (apt-get install python3-dev)"
    return None


def card_problem(card: Card) -> str | None:
    """Why this card gets no kernels unless they are asked for; None if it gets them."""
    if card.is_rocm:
        return "The kernels have never run on an AMD GPU. Set TORCHWELD_BACKEND=triton to try them"
    if card.capability < 70:
        return f"Triton needs sm_70 or newer, and the {card.name} is sm_{card.capability}"
    return None


@functools.cache
def _triton_runs_or_warn(card: Card) -> bool:
    if problem := card_problem(card) or triton_problem():
        warnings.warn(f"torchweld is using its slow reference path. {problem}", RuntimeWarning, stacklevel=2)
    return problem is None


@constant_under_compile
def _kernels_run_on(is_gpu: bool, device: torch.device) -> bool:
    backend = "torch" if reference_is_forced() or is_recording() else requested_backend()
    if backend == "auto":
        return is_gpu and _triton_runs_or_warn(card_of(device))
    if backend == "torch":
        return False
    if problem := triton_problem():
        raise RuntimeError(f"TORCHWELD_BACKEND=triton, but kernels cannot run. {problem}")
    if not is_gpu and not interpreting():
        raise RuntimeError("TORCHWELD_BACKEND=triton needs GPU tensors, or TRITON_INTERPRET=1 for CPU tensors")
    return True


def use_kernels(tensor: Tensor) -> bool:
    """Whether an op on this tensor runs its kernels. There are none for float64, and a tracer gets none."""
    return tensor.dtype in KERNEL_DTYPES and not tensor.is_meta and _kernels_run_on(tensor.is_cuda, tensor.device)


@functools.cache
def _has_fast_dot_or_warn(card: Card, op: str) -> bool:
    if not card.has_fast_dot:
        message = f"torchweld runs {op} on torch's ops: its kernels need sm_80, and the {card.name} is sm_"
        warnings.warn(f"{message}{card.capability}", RuntimeWarning, stacklevel=2)
    return card.has_fast_dot


@constant_under_compile
def _dot_kernels_run_on(device: torch.device, op: str) -> bool:
    return _has_fast_dot_or_warn(card_of(device), op)


def use_dot_kernels(tensor: Tensor, op: str) -> bool:
    """`use_kernels`, for an op whose kernels multiply matrices. An older card is told once that it gets torch's ops."""
    return use_kernels(tensor) and _dot_kernels_run_on(tensor.device, op)
