"""Captures a whole training step in a CUDA graph."""

import dataclasses
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class _Recording:
    eager_calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    inputs: list[Any] = dataclasses.field(default_factory=list)
    result: Any = None


class CapturedStep:
    """Wraps a function that takes one whole training step, and replays it with no Python between its kernels.

    Every call takes exactly one step. For each shape of batch, the first `warmup` calls run eagerly and the next one is
    captured. The function must not sync with the host, and its Python code stops running once it is captured: call a
    scheduler or a logger outside it. It returns detached copies of its tensors. Without a GPU it just runs.

    Args:
        step: Takes tensors, on any device, and hashable constants; also in lists, tuples and dicts.
        warmup: How many calls run eagerly, for each shape of batch, before the capture.
        max_graphs: How many shapes of batch get a graph. One more is an error.
    """

    def __init__(self, step: Callable[..., Any], *, warmup: int = 2, max_graphs: int = 8) -> None:
        if warmup < 1 or max_graphs < 1:
            raise ValueError(f"warmup and max_graphs must be at least 1, got {warmup} and {max_graphs}")
        self._step, self._warmup, self._max_graphs = step, warmup, max_graphs
        self._recordings: dict[Any, _Recording] = {}
        self._stream: Any = None
        self._pool: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values, structure = pytree.tree_flatten((args, kwargs))
        recording = self._recording_for(values, structure)
        devices = [value.device for value in values if isinstance(value, Tensor) and value.is_cuda]
        if not torch.cuda.is_available():
            return _detached(self._step(*args, **kwargs))
        with torch.cuda.device(devices[0] if devices else torch.cuda.current_device()):
            self._load(recording, values)
            if recording.graph is None:
                static_args, static_kwargs = pytree.tree_unflatten(recording.inputs, structure)
                if recording.eager_calls < self._warmup:
                    recording.eager_calls += 1
                    return self._run_eagerly(static_args, static_kwargs)
                graph = torch.cuda.CUDAGraph()
                gc.collect()  # Freeing an older graph in the middle would spoil the capture.
                # In this mode, a data loader's thread may go on pinning memory.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    recording.result = _detached(self._step(*static_args, **static_kwargs))
                # Starting a capture writes the generator's state on that stream, and a replay writes it on this one.
                torch.cuda.current_stream().wait_stream(self._stream)
                recording.graph, self._pool = graph, graph.pool()
            recording.graph.replay()
            return pytree.tree_map_only(Tensor, Tensor.clone, recording.result)

    def _recording_for(self, values: list[Any], structure: Any) -> _Recording:
        described = [(tuple(value.shape), value.dtype) if isinstance(value, Tensor) else value for value in values]
        if any(isinstance(value, Tensor) and value.requires_grad for value in values):
            raise ValueError("a captured step's arguments must not require gradients: they are copied into the graph")
        try:
            recording = self._recordings.get(key := (repr(structure), *described))
        except TypeError:
            kinds = sorted({type(value).__name__ for value in values if not isinstance(value, Tensor)})
            raise TypeError(
                f"a captured step takes tensors and hashable constants in plain containers, got {kinds}"
            ) from None
        if recording is None:
            if len(self._recordings) == self._max_graphs:
                raise RuntimeError(
                    f"this batch, {described}, would need graph number {self._max_graphs + 1}. "
                    "Pad batches to fewer shapes, pass changing numbers as tensors, or raise max_graphs."
                )
            recording = self._recordings[key] = _Recording()
        return recording

    @staticmethod
    def _load(recording: _Recording, values: list[Any]) -> None:
        if not recording.inputs:
            recording.inputs = [torch.empty_like(v, device="cuda") if isinstance(v, Tensor) else v for v in values]
        for static, value in zip(recording.inputs, values, strict=True):
            if isinstance(value, Tensor):
                static.copy_(value, non_blocking=value.is_cuda)

    def _run_eagerly(self, args: Any, kwargs: Any) -> Any:
        """On the stream of the later capture, since autograd ties a parameter's gradient to the stream that made it."""
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = _detached(self._step(*args, **kwargs))
        torch.cuda.current_stream().wait_stream(self._stream)
        return pytree.tree_map_only(Tensor, Tensor.clone, result)


def _detached(result: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, result)
