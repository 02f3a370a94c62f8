"""Helpers that several test files share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchweld._core.case import Maker

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ROOT = Path(__file__).parent.parent
# Triton's interpreter truncates to bf16 instead of rounding.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def maker(dtype=torch.float32):
    return Maker(DEVICE, dtype)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gradients(out, *tensors):
    upstream = torch.linspace(-1, 2, out.numel(), device=DEVICE).sin().view(out.shape)
    return [out, *torch.autograd.grad(out, tensors, upstream)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """Warms `function` up with one call, then captures another. Returns the graph and the captured result."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    torch.cuda.current_stream().wait_stream(stream)  # Starting a capture writes the generator's state on that stream.
    return graph, result


def user_environment(**changes):
    """The environment less what the suite set. A change of None removes a variable."""
    changes = {"TRITON_INTERPRET": None, "TORCHWELD_BACKEND": None, **changes}
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def run_python(*arguments, **changes):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=user_environment(**changes), capture_output=True, text=True, check=False)


@contextlib.contextmanager
def saved_tensors():
    """Collects what autograd keeps for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        yield saved


class OperatorCalls(TorchDispatchMode):
    """Records the last call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "torchweld":
            self.calls[operator] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        return operator(*args, **kwargs or {})
