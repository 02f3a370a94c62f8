"""Checks and times benchmarks, and gathers the report that `torchweld bench` prints and saves."""

import gc
import importlib.metadata
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from torchweld import __version__
from torchweld._bench import timing
from torchweld._bench.benchmark import installed
from torchweld._bench.suite import BENCHMARKS


def new_report() -> dict[str, Any]:
    versions = {"torchweld": __version__, "torch": torch.__version__, "triton": importlib.metadata.version("triton")}
    for peer, distribution in {"liger": "liger-kernel", "timm": "timm", "transformers": "transformers"}.items():
        if installed(peer):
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


def measure(name: str, report: dict[str, Any]) -> dict[str, Any]:
    """Adds the benchmark's entry to the report, and returns it. Nothing is timed unless our result is right."""
    _release()
    if BENCHMARKS[name].clock == "kernel":
        entry = _entry(name, report)
    else:
        # Once torch's profiler has run, every launch of that process takes about 7 µs longer on the host.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            entry = fresh_process.submit(_entry, name, report).result()
    report["cases"][name] = entry
    return entry


def _entry(case: str, report: dict[str, Any]) -> dict[str, Any]:
    benchmark, device = BENCHMARKS[case], torch.device("cuda", torch.cuda.current_device())
    runs = benchmark.contenders(device)
    first_call = {name: timing.seconds(run) for name, run in runs.items()}
    benchmark.check(device)
    for run in runs.values():
        run()  # A second call may still capture a graph.
    slowest = max(timing.seconds(run, 2) for run in runs.values())
    rounds = 15 if slowest < 0.05 else 3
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
