"""Without a GPU, a stand-in for CUDA graphs lets the tests run all of a captured step's bookkeeping."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class RecordedOps(TorchDispatchMode):
    """Like a graph, it repeats the same ops on the same memory, with the numbers that they had at first."""

    def __init__(self, function):
        super().__init__()
        self.ops, self.has_run_ahead = [], True
        with self:
            function()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and func.namespace != "profiler":
            self.ops.append((func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        if self.has_run_ahead:  # Unlike a capture, recording has already taken the first step.
            self.has_run_ahead = False
            return
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, recorded in self.ops:
                for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def pool_test(self):
        return lambda address: False


class CpuForGpu:
    type = "cpu"

    def is_available(self):
        return True

    def selected(self, tensors):
        return contextlib.nullcontext(0)

    def run(self, function):
        return function()

    def capture(self, function, sibling):
        return RecordedOps(function)


@pytest.fixture
def replays(monkeypatch, _fresh_state):
    """Makes `CapturedStep` capture on any machine. The list gains an item at each replay."""
    counted, graph = [], torch.cuda.CUDAGraph
    if not torch.cuda.is_available():
        graph = RecordedOps
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")  # The stand-in sees torch's ops, and not kernels.
        monkeypatch.setattr("torchweld._capture.step.Gpu", CpuForGpu)
    replay = graph.replay
    monkeypatch.setattr(graph, "replay", lambda self: (counted.append(None), replay(self))[1])
    return counted
