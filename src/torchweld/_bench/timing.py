"""Clocks for the GPU. Contenders take turns, so that drift in its clock rate falls on all of them alike."""

import statistics
import time
from collections.abc import Mapping

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from torchweld._bench.benchmark import Run

_MARKER = "spin_kernel"  # What torch.cuda._sleep launches.


def seconds(run: Run, repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def kernel_microseconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """The median, over the rounds, of each run's summed kernel and copy time, starting from a cold L2 cache."""
    # Reading evicts the cache without leaving dirty lines for the next run to write back.
    filler = torch.zeros(torch.cuda.get_device_properties().L2_cache_size, dtype=torch.float32, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(rounds):
            for run in runs.values():
                filler.sum()
                torch.cuda._sleep(1)
                run()
                torch.cuda._sleep(1)
        torch.cuda.synchronize()
    events = [
        event for event in trace.events() if event.device_type == DeviceType.CUDA and not event.is_user_annotation
    ]
    spans = [0.0]
    for event in sorted(events, key=lambda event: event.time_range.start):
        if _MARKER in event.name:
            spans.append(0.0)
        else:
            spans[-1] += event.time_range.elapsed_us()
    timed = spans[1::2]
    if len(timed) != rounds * len(runs):
        raise RuntimeError(f"the profiler recorded {len(timed)} of {rounds * len(runs)} runs")
    return {name: statistics.median(timed[index :: len(runs)]) for index, name in enumerate(runs)}


def wall_microseconds(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """The median time of a run when they follow each other with no sync, so that host and GPU overlap."""
    repeats = {name: min(max(round(0.02 / seconds(run)), 3), 500) for name, run in runs.items()}
    samples = [{name: seconds(run, repeats[name]) for name, run in runs.items()} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(sample[name] for sample in samples) for name in runs}


def peak_mebibytes(run: Run) -> float:
    """The most memory that a run holds above what it starts with."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def bytes_per_microsecond() -> float:
    """The bandwidth of the faster of two large elementwise kernels."""
    x, y, out = torch.randn(3, 2**28, device="cuda")
    runs = {"scale": lambda: torch.mul(x, 2, out=out), "add": lambda: torch.add(x, y, out=out)}
    times = kernel_microseconds(runs, 10)
    return max(2 * x.nbytes / times["scale"], 3 * x.nbytes / times["add"])


def flops_per_microsecond() -> float:
    """The rate of a large bf16 matrix product."""
    x, y = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    x @ y
    return 2 * 8192**3 / kernel_microseconds({"product": lambda: x @ y}, 20)["product"]
