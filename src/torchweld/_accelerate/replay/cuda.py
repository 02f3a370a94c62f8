"""The calls to CUDA. The rest of the package is bookkeeping, which the tests also run on a CPU."""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.replay import Uncapturable
from torchweld._core.failed_captures import cleaning_up_after

_STREAMS_IN_A_POOL = 32
_RECORDERS: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch frees a stream's cuBLAS workspace with any graph that was captured on it, so no two lanes may share one."""
    taken = {recorder.stream for recorder in _RECORDERS}
    for _ in range(_STREAMS_IN_A_POOL):
        if (stream := torch.cuda.Stream(device, priority=-2)) not in taken:  # Few programs draw from this pool.
            return stream
    raise Uncapturable("too many models are captured at once")


class Recorder:
    """Captures one lane's graphs. Backward graphs have a pool of their own, so they never overwrite what is kept."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.stream = device, _own_stream(device)
        self._pools = {is_backward: torch.cuda.graph_pool_handle() for is_backward in (False, True)}
        self._graphs: list[torch.cuda.CUDAGraph] = []
        _RECORDERS.add(self)

    @staticmethod
    def obstacle(tensor: Tensor) -> str | None:
        if not tensor.is_cuda:
            return "its tensors are not on a GPU"
        return "the whole step is being captured" if torch.cuda.is_current_stream_capturing() else None

    @staticmethod
    def current_stream(tensor: Tensor) -> int:
        return torch._C._cuda_getCurrentRawStream(tensor.get_device())

    @staticmethod
    def generator(device: torch.device) -> torch.Generator:
        return torch.cuda.default_generators[device.index]

    def room(self) -> int:
        """The bytes that the process may still allocate."""
        free, total = torch.cuda.mem_get_info(self._device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return min(free, allowed - torch.cuda.memory_reserved(self._device))

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    def warm_up(self, function: Callable[[], None]) -> None:
        """Builds kernels and plans, which a capture cannot do, and finds out whether the function waits for the GPU."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            raise Uncapturable("it waits for the GPU")

    def release_cache(self) -> None:
        """A capture cannot take memory from the allocator's cache, nor free it when it runs short."""
        torch.cuda.empty_cache()

    def capture(self, function: Callable[[], None], is_backward: bool) -> Any:
        """Returns what replays the function, which has not run."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        self._graphs.append(graph)
        gc.disable()  # Freeing an older graph in the middle would spoil the capture.
        try:
            with self._on_own_stream(), cleaning_up_after(graph, self._pools[is_backward]):
                # In this mode, a data loader's thread may go on pinning memory.
                graph.capture_begin(self._pools[is_backward], capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay

    def borrow(self, tensor: Tensor) -> Tensor:
        """The same memory without owning it, so that the pool can give it to the graphs of other shapes too."""
        storage = tensor.untyped_storage()
        borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
        return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
