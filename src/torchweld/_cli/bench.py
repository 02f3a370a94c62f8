"""`torchweld bench` and `torchweld sweep`."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from torchweld._bench import runner, sizes
from torchweld._bench.benchmark import OURS
from torchweld._cli.output import console, fail, require_kernels, say
from torchweld._core.files import replacing

_JsonFile = Annotated[Path | None, typer.Option("--json", help="Also write the results to this file.")]
_HEADINGS = {
    "kernel_us": "kernel µs",
    "wall_us": "wall µs",
    "peak_mib": "peak MiB",
    "kept_mib": "kept MiB",
    "first_call_s": "first call s",
}


def bench(
    cases: Annotated[list[str] | None, typer.Argument(metavar="[CASE]...", show_default="all")] = None,
    json_file: _JsonFile = None,
    list_cases: Annotated[bool, typer.Option("--list", help="Show the cases and stop.")] = False,
    only: Annotated[
        str | None, typer.Option(help="The contenders to run, such as torchweld,eager.", show_default="all")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Time fewer rounds.")] = False,
) -> None:
    """Check our results, then time them beside the hardware's floor and every peer that is installed."""
    if list_cases:
        for name, work in runner.WORK.items():
            say(f"{name:16} {work}")
        return
    chosen = None if only is None else [contender.strip() for contender in only.split(",")]

    def measure(name: str, report: dict[str, Any]) -> None:
        entry = runner.measure(name, report, chosen, quick)
        _show(name, entry)
        if absent := [contender for contender in chosen or [] if contender not in entry["us"]]:
            say(f"not run, since this case has no such contender or it is not installed: {', '.join(absent)}")

    _run(cases, runner.WORK, json_file, measure)


def sweep(
    cases: Annotated[list[str] | None, typer.Argument(metavar="[OP]...", show_default="all")] = None,
    json_file: _JsonFile = None,
) -> None:
    """Check and time the main ops beside eager torch at odd widths, few rows and very many."""
    _run(cases, sizes.SWEEPS, json_file, lambda name, report: _show_sizes(name, sizes.measure(name, report)))


def _run(
    cases: list[str] | None, known: Collection[str], json_file: Path | None, measure: Callable[[str, Any], None]
) -> None:
    if unknown := [name for name in cases or [] if name not in known]:
        fail(f"no case is named {unknown[0]!r}; the cases are {', '.join(known)}")
    if json_file is not None and (json_file.is_dir() or not json_file.parent.is_dir()):
        fail(f"cannot write {json_file}: it must be a file in a folder that exists")
    require_kernels()
    report, problems = runner.new_report(), []
    say(f"{report['device']}: {report['bytes_per_us'] / 1e6:.2f} TB/s, {report['flops_per_us'] / 1e6:.0f} TFLOP/s")
    for name in cases or known:
        try:
            measure(name, report)
        except AssertionError as error:
            problems.append(f"{name} gave a wrong result: {error}")
        except runner.NoContender as error:
            problems.append(f"--only leaves {name} nothing to run: {error}")
        except torch.OutOfMemoryError:
            problems.append(f"{name} does not fit in the GPU's free memory")
        except ModuleNotFoundError as error:
            problems.append(f"{name} needs {error.name}: pip install 'torchweld[peers]'")
        if json_file is not None and report["cases"]:
            try:
                with replacing(json_file) as file:
                    file.write(f"{json.dumps(report, indent=1)}\n".encode())
            except OSError as error:
                fail(f"cannot write {json_file}: {error.strerror}")
    if problems:
        fail("\nerror: ".join(problems))


def _show(name: str, entry: dict[str, Any]) -> None:
    say(f"\n{name}: {entry['work']}")
    times = entry["us"]
    columns = [column for column in _HEADINGS if column in entry]
    table = Table("", *map(_HEADINGS.__getitem__, columns), f"{entry['clock']} time / ours", box=None)
    for contender, time in times.items():
        figures = [entry[column].get(contender) for column in columns]
        figures[0] = time if contender == "floor" else figures[0]
        ratio = f"{time / times[OURS]:.2f}" if OURS in times else ""
        table.add_row(contender, *("" if figure is None else f"{figure:,}" for figure in figures), ratio)
    console.print(table)


def _show_sizes(name: str, entry: dict[str, Any]) -> None:
    say(f"\n{name}")
    table = Table(entry["axes"], "kernel µs", "eager", "eager / ours", box=None)
    for shape, times in entry["us"].items():
        table.add_row(shape, f"{times[OURS]:,}", f"{times['eager']:,}", f"{times['eager'] / times[OURS]:.2f}")
    console.print(table)
