"""Times a step's contenders, each in a process of its own.

Several do not fit on one card together, peers patch torch and share Dynamo's caches, and once torch's profiler has run,
every launch of that process takes about 7 µs longer on the host.
"""

import contextlib
import multiprocessing
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from torchweld._bench import timing
from torchweld._bench.benchmark import OURS
from torchweld._bench.steps import STEPS
from torchweld._bench.steps.case import Size, Step

_WARM_UP_EPOCHS = 3  # The last of the peers to settle runs a shape once, captures it and then replays it.


def measure(name: str, contenders: Sequence[str], quick: bool = False, size: Size = "full") -> dict[str, Any]:
    """The case's entry in the report. Raises AssertionError if ours is among the contenders and its result is wrong."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {contender: stack.enter_context(ProcessPoolExecutor(1, spawn)) for contender in contenders}
        for imported in [process.submit(_import_libraries, name) for process in processes.values()]:
            imported.result()
        figures = {}
        for contender, process in processes.items():
            figures[contender] = process.submit(_figures, name, contender, quick, size).result()
            if contender == OURS:  # Afterwards, so that the first step finds no kernels compiled.
                process.submit(_check, name).result()
            process.shutdown()
    columns = {
        column: {contender: own[column] for contender, own in figures.items() if column in own}
        for column in ("kernel_us", "wall_us", "peak_mib", "kept_mib", "first_call_s")
    }
    return {"work": STEPS[name].work, "clock": "wall", "us": columns["wall_us"], **columns}


def _import_libraries(name: str) -> None:
    STEPS[name].step("eager", torch.device("cpu"), "tiny")


def _check(name: str) -> None:
    STEPS[name].check(torch.device("cuda"))


def _figures(name: str, contender: str, quick: bool, size: Size) -> dict[str, float]:
    torch.backends.cudnn.benchmark = True
    return time_step(STEPS[name].step(contender, torch.device("cuda"), size), quick)


def time_step(step: Step, quick: bool = False) -> dict[str, float]:
    """Times are means over the batches, and memory is the most that any of them takes.

    `peak_mib` is everything: weights, optimizer state, activations and the pools of CUDA graphs. `kept_mib` is what a
    forward leaves allocated, and is left out where graphs hide that in their pools.
    """
    first_call = timing.seconds(lambda: step.train(step.batches[0]))
    for _ in range(_WARM_UP_EPOCHS):
        step.epoch()
    seconds, rounds = (0.25, 3) if quick else (0.5, 7)
    repeats = max(round(seconds / timing.seconds(step.epoch)), 1)
    torch.cuda.reset_peak_memory_stats()
    wall = statistics.median(timing.seconds(step.epoch, repeats) for _ in range(rounds))
    pooled = _idle_bytes_in_graph_pools()
    figures = {"peak_mib": (torch.cuda.max_memory_allocated() + pooled) / 2**20}
    figures["wall_us"] = 1e6 * wall / len(step.batches)
    figures["kernel_us"] = timing.kernel_microseconds({"": step.epoch}, 1 if quick else 3)[""] / len(step.batches)
    if not pooled:
        figures["kept_mib"] = max(_kept_bytes(step, batch) for batch in step.batches) / 2**20
    return {column: round(figure, 1) for column, figure in figures.items()} | {"first_call_s": round(first_call, 2)}


def _idle_bytes_in_graph_pools() -> int:
    """A replay uses this memory without allocating it."""
    segments = (segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)


def _kept_bytes(step: Step, batch: Any) -> int:
    before = torch.cuda.memory_allocated()
    result = step.forward(batch)
    return torch.cuda.memory_allocated() - before - result.nbytes
