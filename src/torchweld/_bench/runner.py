"""Checks and times benchmarks, and gathers the report that `torchweld bench` prints and saves."""

import gc
import importlib.metadata
import multiprocessing
from collections.abc import Collection, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from torchweld import __version__
from torchweld._bench import timing
from torchweld._bench.benchmark import OURS, installed
from torchweld._bench.steps import STEPS
from torchweld._bench.steps.measure import measure as measure_step
from torchweld._bench.suite import BENCHMARKS

WORK = {name: case.work for cases in (BENCHMARKS, STEPS) for name, case in cases.items()}


class NoContender(Exception):
    """None of the chosen contenders runs this case. The message names those that do."""


def new_report() -> dict[str, Any]:
    versions = {"torchweld": __version__, "torch": torch.__version__, "triton": importlib.metadata.version("triton")}
    for peer in ("liger", "flashoptim", "torchao", "timm", "transformers", "peft"):
        if installed(peer):
            distribution = "liger-kernel" if peer == "liger" else peer
            versions[distribution] = importlib.metadata.version(distribution)
    return {
        "device": torch.cuda.get_device_name(),
        "versions": versions,
        "bytes_per_us": round(timing.bytes_per_microsecond()),
        "flops_per_us": round(timing.flops_per_microsecond()),
        "cases": {},
    }


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _rounded(values: dict[str, float], digits: int = 1) -> dict[str, float]:
    return {name: round(value, digits) for name, value in values.items()}


def _chosen(contenders: Iterable[str], only: Collection[str] | None) -> list[str]:
    known = list(contenders)
    if not (chosen := [contender for contender in known if only is None or contender in only]):
        raise NoContender(f"its contenders are {', '.join(known)}")
    return chosen


def measure(
    name: str, report: dict[str, Any], only: Collection[str] | None = None, quick: bool = False
) -> dict[str, Any]:
    """Adds the case's entry to the report, and returns it. No time of ours is reported unless its result is right.

    Args:
        only: The contenders to run, of those that the case has.
        quick: Time fewer rounds.
    """
    _release()
    if name in STEPS:
        entry = measure_step(name, _chosen(STEPS[name].contenders(), only), quick)
    elif BENCHMARKS[name].clock == "kernel":
        entry = _entry(name, report, only, quick)
    else:
        # Once torch's profiler has run, every launch of that process takes about 7 µs longer on the host.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            entry = fresh_process.submit(_entry, name, report, only, quick).result()
    report["cases"][name] = entry
    return entry


def _entry(case: str, report: dict[str, Any], only: Collection[str] | None, quick: bool) -> dict[str, Any]:
    benchmark, device = BENCHMARKS[case], torch.device("cuda", torch.cuda.current_device())
    runs = benchmark.contenders(device)
    runs = {name: runs[name] for name in _chosen(runs, only)}
    first_call = {name: timing.seconds(run) for name, run in runs.items()}
    if OURS in runs:
        benchmark.check(device)
    for run in runs.values():
        run()  # A second call may still capture a graph.
    slowest = max(timing.seconds(run, 2) for run in runs.values())
    rounds = 15 if slowest < 0.05 and not quick else 3
    times = {"wall": timing.wall_microseconds(runs, min(rounds, 7)), "kernel": timing.kernel_microseconds(runs, rounds)}
    headline = dict(times[benchmark.clock])
    if benchmark.bytes:
        headline["floor"] = benchmark.bytes / report["bytes_per_us"]
    elif benchmark.flops:
        headline["floor"] = benchmark.flops / report["flops_per_us"]
    return {
        "work": benchmark.work,
        "clock": benchmark.clock,
        "us": _rounded(headline),
        "kernel_us": _rounded(times["kernel"]),
        "wall_us": _rounded(times["wall"]),
        "peak_mib": _rounded({name: timing.peak_mebibytes(run) for name, run in runs.items()}),
        "first_call_s": _rounded(first_call, 2),
    }
