"""Repairs what torch leaves behind when CUDA rejects a capture."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_REJECTED: list[torch.cuda.CUDAGraph] = []  # Torch's allocator of pinned memory goes on pointing to them.


@contextlib.contextmanager
def cleaning_up_after(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Goes around a capture. Without it, every later draw of random numbers in the process would raise."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The capture did end, and the error is the captured function's own.
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
            _REJECTED.append(graph)
        with contextlib.suppress(RuntimeError):  # The first error is the one to report.
            _finish_a_capture()
        raise


def _finish_a_capture() -> None:
    """Nothing else takes the generator out of its capturing state."""
    graph, value, stream = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        value.zero_()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
