"""What this card can do, measured after the recording. It takes a fraction of a second, and no random state."""

import functools
from collections.abc import Callable

import torch

TF32 = "tf32"
Precision = torch.dtype | str


def _least_seconds(run: Callable[[], object]) -> float:
    """Runs are queued back to back, so that the host's time is hidden."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for mark in marks:
        run()
        mark.record()
    marks[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3


@functools.cache
def bytes_per_second(device: int) -> float:
    """Of a sum of two tensors far larger than the L2 cache."""
    with torch.cuda.device(device), torch.no_grad():
        x, y, out = torch.ones(3, 2**26, dtype=torch.float32, device="cuda")
        return 3 * x.nbytes / _least_seconds(lambda: torch.add(x, y, out=out))


@functools.cache
def flops_per_second(device: int, precision: Precision) -> float:
    """Of a large matrix product. Tensor cores run TF32 at half their 16-bit rate, and 8-bit types at twice it."""
    if not isinstance(precision, torch.dtype):
        return flops_per_second(device, torch.float16) / 2
    if precision.itemsize == 1:
        return flops_per_second(device, torch.float16) * 2
    size = 8192 if precision.itemsize == 2 else 4096
    with torch.cuda.device(device), torch.no_grad():
        # On zeros a card draws less power, and so runs faster than on any real data.
        x, y, out = torch.randn(3, size, size, dtype=precision, device="cuda", generator=torch.Generator("cuda"))
        return 2 * size**3 / _least_seconds(lambda: torch.mm(x, y, out=out))
