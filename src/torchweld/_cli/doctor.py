"""`torchweld doctor`."""

import importlib
import os
import platform
import tempfile
from pathlib import Path
from typing import Any

import torch
import typer

from torchweld import __version__, functional
from torchweld._cli.output import say
from torchweld._core.backend import c_compiler, card_problem, requested_backend, triton_problem, use_kernels
from torchweld._core.cards import Card, card_of


def doctor() -> None:
    """Show what torchweld finds here, run one kernel, and name the cure for what is missing."""
    has_gpu = torch.cuda.is_available()
    _report("torchweld", __version__)
    _report("Python", platform.python_version())
    _report("torch", torch.__version__)
    _report("Triton", _triton_version())
    _report("GPU", _gpus() if has_gpu else "none")
    for card in dict.fromkeys(card_of(torch.device("cuda", index)) for index in range(torch.cuda.device_count())):
        _report("card", f"The {card.name} gets {what_it_gets(card)}")
    _report("C compiler", c_compiler() or "none")
    cures = [triton_problem(), None if has_gpu else _gpu_cure()]
    if triton_problem() is None:
        cache = Path(importlib.import_module("triton").knobs.cache.dir)
        _report("cache folder", str(cache))
        cures.append(_cache_cure(cache))
    broken = has_gpu and any(cures)
    try:
        _run_one_op(torch.device("cuda" if has_gpu else "cpu"))
    except Exception as error:  # Whatever stops the op is the diagnosis.
        _report("check", f"failed: {error}")
        broken = True
    for cure in filter(None, cures):
        _report("cure", cure)
    raise typer.Exit(int(broken))


def _report(name: str, value: str) -> None:
    say(f"{name:13}{value}")


def _triton_version() -> str:
    try:
        return importlib.import_module("triton").__version__
    except ImportError as error:
        return f"none ({error})"


def _gpus() -> str:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "; ".join(f"{card.name} ({_architecture(card)}, {card.total_memory / 2**30:.0f} GiB)" for card in cards)


def _architecture(properties: Any) -> str:
    return f"sm_{properties.major}{properties.minor}" if torch.version.hip is None else properties.gcnArchName


def what_it_gets(card: Card) -> str:
    if problem := card_problem(card):
        return f"no kernels. {problem}"
    if card.has_fast_dot:
        return f"every kernel, with tiles that fit its {card.shared_memory // 1024} KiB of shared memory"
    return (
        "torch's ops for attention, block-sparse products, the LSTM and the dot interaction, and our kernels for the "
        "rest. It has no bf16 arithmetic, so train in fp16 with loss scaling, as `torchweld train` does"
    )


def _gpu_cure() -> str:
    if torch.version.cuda is None and torch.version.hip is None:
        return "This torch is built without GPU support. On a machine with a GPU, install a CUDA build from pytorch.org"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "torch finds no GPU. Check that CUDA_VISIBLE_DEVICES names one, or unset it"
    return "torch finds no GPU. If there is one, install or update its driver until nvidia-smi lists it"


def _cache_cure(cache: Path) -> str | None:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        return f"Triton cannot write to {cache} ({error.strerror}). Point TRITON_CACHE_DIR at a writable folder"
    return None


def _run_one_op(device: torch.device) -> None:
    requested, input = requested_backend(), torch.randn(4, 1000, device=device)
    on_kernels = use_kernels(input)
    if requested != "auto":
        reason = f"TORCHWELD_BACKEND={requested}"
    elif input.is_cuda:
        obstacle = "Triton cannot run" if triton_problem() else "this card gets no kernels"
        reason = "there is a GPU, and Triton can run" if on_kernels else obstacle
    else:
        reason = "there is no GPU"
    _report("backend", f"{'triton (the kernels)' if on_kernels else 'torch (the reference path)'}, because {reason}")
    torch.testing.assert_close(functional.layer_norm(input, 1000), torch.nn.functional.layer_norm(input, (1000,)))
    _report("check", f"the layer_norm {'kernel' if on_kernels else 'reference'} ran on {device} and is right")
