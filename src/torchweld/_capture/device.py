"""The calls to CUDA. The rest of the package is bookkeeping, which the tests also run on a CPU."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchweld._core.failed_captures import cleaning_up_after


class Graph:
    def __init__(self, function: Callable[[], None], stream: torch.cuda.Stream, sibling: "Graph | None") -> None:
        """Captures the function, which does not run it. A graph shares its sibling's memory pool."""
        self._graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if sibling is None else sibling._graph.pool()
        gc.collect()  # Freeing an older graph in the middle would spoil the capture.
        # The outer context restores the stream if the capture fails. In this mode, a loader may go on pinning memory.
        with (
            cleaning_up_after(self._graph, pool),
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"),
        ):
            function()
        # Starting a capture writes the generator's state on that stream, and a replay writes it on this one.
        torch.cuda.current_stream().wait_stream(stream)

    def replay(self) -> None:
        self._graph.replay()

    def pool_test(self) -> Callable[[int], bool]:
        """A function that tells whether an address lies in the graph's pool."""
        pool = tuple(self._graph.pool())
        segments = [part for part in torch.cuda.memory_snapshot() if tuple(part["segment_pool_id"]) == pool]
        spans = [range(part["address"], part["address"] + part["total_size"]) for part in segments]
        return lambda address: any(address in span for span in spans)


class Gpu:
    type = "cuda"

    def __init__(self) -> None:
        self._streams: dict[int, torch.cuda.Stream] = {}

    @staticmethod
    def is_available() -> bool:
        return torch.cuda.is_available()

    @contextlib.contextmanager
    def selected(self, tensors: list[Tensor]) -> Iterator[int]:
        """Makes the first GPU among the tensors' devices the current one, and gives its index."""
        index = next((tensor.get_device() for tensor in tensors if tensor.is_cuda), torch.cuda.current_device())
        with torch.cuda.device(index):
            yield index

    def _stream(self) -> torch.cuda.Stream:
        if (index := torch.cuda.current_device()) not in self._streams:
            self._streams[index] = torch.cuda.Stream()
        return self._streams[index]

    def run(self, function: Callable[[], Any]) -> Any:
        """On the stream of the later capture, since autograd ties a parameter's gradient to the stream that made it."""
        stream = self._stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                return function()
        finally:
            torch.cuda.current_stream().wait_stream(stream)

    def capture(self, function: Callable[[], None], sibling: Graph | None) -> Graph:
        return Graph(function, self._stream(), sibling)
