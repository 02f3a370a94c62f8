"""The suite runs the kernels on the GPU if there is one, and in Triton's interpreter if not."""

import gc
import importlib.util
import os
import sys

import pytest
import quick_run
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
# Parts of their ids, longest first. Started last, they would leave the other cores idle.
LONG_TESTS = ("test_kernel_builds", "test_examples", "test_docs", "/recipes/", "/cli/", "/bench/", "test_inductor")
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(100_000)  # On a GPU, garbage would hold memory that the other workers need.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# Each test worker would otherwise start one compiler process for each core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure():
    if HAS_TRITON and not HAS_GPU:
        import interpreter_patches

        interpreter_patches.apply()


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    quick_run.mark_the_rest_full(items)
    items.sort(key=lambda item: [part not in item.nodeid for part in LONG_TESTS])
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("kernels") and not HAS_TRITON:
            item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.fixture(autouse=True, scope="session")
def _frozen_imports():
    """Or every full garbage collection would walk all of torch, transformers and the collected tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "triton" if HAS_TRITON else "torch")
    torch.manual_seed(0)
    yield
    if state := sys.modules.get("accelerate.state"):  # A Trainer leaves its settings for the whole process.
        state.AcceleratorState._reset_state(reset_partial_state=True)
    if HAS_GPU and torch.cuda.memory_reserved() > 2**29:  # Other workers share the card.
        torch.cuda.empty_cache()


@pytest.fixture(params=[pytest.param("triton", marks=pytest.mark.kernels), "torch"])
def backend(request, monkeypatch, _fresh_state):
    """Runs a test on the kernels, and again on the reference."""
    monkeypatch.setenv("TORCHWELD_BACKEND", request.param)
    return request.param


@pytest.fixture
def poison():
    """Torch fills fresh memory with NaN in this mode, so an output that a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
