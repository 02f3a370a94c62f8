"""Notices the end of each training step, in code that knows nothing of the profiler."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchweld._engine.tables import capturing
from torchweld._profile.marks import is_ours
from torchweld._profile.patching import wrapping


class Steps:
    """A step ends when the first optimizer seen has stepped, or a CUDA graph that captured its step has been replayed.

    Only the thread that began watching counts, since torch's profiler must start and stop on one thread.
    """

    def __init__(self, on_step: Callable[[], None]) -> None:
        self.our_optimizers: set[str] = set()
        self._on_step, self._thread = on_step, 0
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._stepping = self._captured_step = False
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with (
            register_optimizer_step_pre_hook(self._before),
            register_optimizer_step_post_hook(self._after),
            wrapping(torch.cuda.CUDAGraph, "capture_end", self._noting_capture),
            wrapping(torch.cuda.CUDAGraph, "replay", self._counting_replay),
        ):
            yield

    @torch._disable_dynamo  # Torch's optimizers break the graph anyway.
    def _before(self, optimizer: Optimizer, *_: Any) -> None:
        if is_ours(optimizer):
            self.our_optimizers.add(type(optimizer).__name__)
        if self._leader() is None:
            self._leader = weakref.ref(optimizer)
        self._stepping |= self._leader() is optimizer

    @torch._disable_dynamo
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        # A subclass that calls its base's `step` runs the hooks twice.
        if not self._stepping or self._leader() is not optimizer:
            return
        self._stepping = False
        if capturing():
            self._captured_step = True
        else:
            self._count()

    def _count(self) -> None:
        if threading.get_ident() == self._thread:
            self._on_step()

    def _noting_capture(self, capture_end: Callable[..., None]) -> Callable[..., None]:
        def noting(graph: torch.cuda.CUDAGraph) -> None:
            if self._captured_step:
                self._graphs.add(graph)
            self._captured_step = False
            capture_end(graph)

        return noting

    def _counting_replay(self, replay: Callable[..., None]) -> Callable[..., None]:
        def counting(graph: torch.cuda.CUDAGraph) -> None:
            replay(graph)
            if graph in self._graphs:
                self._count()

        return counting
