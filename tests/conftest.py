"""The suite runs the kernels on the GPU if there is one, and in Triton's interpreter if not."""

import importlib.util
import os

import numpy as np
import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=20)
settings.load_profile("seeded")


def pytest_configure():
    if HAS_TRITON and not HAS_GPU:
        _patch_triton_language_once_per_launch()
        _sum_as_a_tree()
        _multiply_as_tensor_cores_do()


def _sum_as_a_tree():
    """A GPU sums a tile pairwise. NumPy does so only along an axis that is adjacent in memory."""
    from triton.runtime import interpreter

    def pairwise(reduction, input):
        data, axis = input.handle.data, reduction.axis
        if axis is not None:
            data = np.moveaxis(np.moveaxis(data, axis, -1).copy(), -1, axis)
        return reduction.to_tensor(np.sum(data, axis=axis, keepdims=reduction.keep_dims), input.dtype)

    interpreter.ReduceOps.sum = pairwise


def _multiply_as_tensor_cores_do():
    """They add 16 exact products at a time to the sum, alike all over a tile. Attention's backward counts on that.

    On some CPUs, NumPy's BLAS rounds one dot product differently from place to place in the tile.
    """
    from triton.runtime import interpreter

    blas_dot = interpreter.InterpreterBuilder.create_dot

    def dot(builder, a, b, accumulator, *options):
        if a.data.dtype != np.float16:
            return blas_dot(builder, a, b, accumulator, *options)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), accumulator.data
        for first in range(0, left.shape[-1], 16):
            total = (total + left[..., first : first + 16] @ right[..., first : first + 16, :]).astype(total.dtype)
        return interpreter.TensorHandle(total, accumulator.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = dot


def _patch_triton_language_once_per_launch():
    """The interpreter patches `triton.language` again on every call of a device function, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        family = function.__module__ if function.__module__.startswith("triton") else "ours"
        if family not in patched:
            patched[family] = patch(function)
        return patched[family]

    def launch_afresh(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("kernels") and not HAS_TRITON:
            item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "triton" if HAS_TRITON else "torch")
    torch.manual_seed(0)
    yield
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
