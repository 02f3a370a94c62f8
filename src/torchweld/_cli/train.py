"""`torchweld train`."""

import enum
import functools
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TextIO

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from torchweld._cli.output import console, fail, say
from torchweld._core.backend import use_kernels
from torchweld._recipes import ranks
from torchweld._recipes.bert import BertRecipe
from torchweld._recipes.dlrm import DlrmRecipe
from torchweld._recipes.recipe import InputError, Recipe
from torchweld._recipes.sparse_lm import SparseLmRecipe
from torchweld._recipes.training import Run

app = typer.Typer(help="Train a model on torchweld's kernels.", no_args_is_help=True)


class SizeName(enum.StrEnum):
    tiny = "tiny"
    base = "base"
    large = "large"


class ModelName(enum.StrEnum):
    transformer = "transformer"
    lstm = "lstm"


_Text = Annotated[Path | None, typer.Option(help="A UTF-8 text file.", show_default="Python's manual")]
_TextSteps = Annotated[int | None, typer.Option(min=1, show_default="300 for tiny, else 1000")]
_Size = Annotated[SizeName | None, typer.Option(show_default="base on a GPU, else tiny")]
_Baseline = Annotated[bool, typer.Option("--baseline", help="Also train the plain-torch twin.")]
_Metrics = Annotated[Path | None, typer.Option(help="Write each step's loss here, as JSON lines.")]
_Checkpoint = Annotated[Path | None, typer.Option(help="Save to this folder, and resume from it.")]


@app.command()
def bert(
    data: _Text = None,
    size: _Size = None,
    steps: _TextSteps = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
) -> None:
    """Train a masked language model on a text, with bytes as tokens."""
    with ranks.joined() as device:
        _run(lambda name: BertRecipe(data, name, device), device, data, size, steps, baseline, metrics, checkpoint)


@app.command()
def dlrm(
    data: Annotated[Path | None, typer.Option(help="A Criteo file or folder.", show_default="synthetic")] = None,
    size: _Size = None,
    steps: Annotated[int | None, typer.Option(min=1, show_default="600 for tiny, else 2000")] = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
    table_rows: Annotated[
        int | None, typer.Option(min=1, help="The most rows of a table.", show_default="by size")
    ] = None,
) -> None:
    """Train NVIDIA's DLRM to predict clicks."""
    with ranks.joined() as device:
        make_recipe = functools.partial(DlrmRecipe, data, table_rows=table_rows, device=device)
        _run(make_recipe, device, data, size, steps, baseline, metrics, checkpoint)


@app.command()
def sparse_lm(
    data: _Text = None,
    size: _Size = None,
    steps: _TextSteps = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
    model: Annotated[ModelName, typer.Option(help="What is block-sparse.")] = ModelName.transformer,
) -> None:
    """Train a block-sparse model to predict the next byte of a text."""
    with ranks.joined() as device:
        make_recipe = functools.partial(SparseLmRecipe, data, kind=model.value, device=device)
        _run(make_recipe, device, data, size, steps, baseline, metrics, checkpoint)


def _run(
    make_recipe: Callable[[str], Recipe],
    device: torch.device,
    data: Path | None,
    size: SizeName | None,
    steps: int | None,
    baseline: bool,
    metrics: Path | None,
    checkpoint: Path | None,
) -> None:
    if ranks.rank():
        console.quiet, metrics = True, None
    size = size or (SizeName.base if device.type == "cuda" else SizeName.tiny)
    try:
        path = "torchweld's kernels" if use_kernels(torch.empty(0, device=device)) else "the reference path"
    except (ValueError, RuntimeError) as error:
        fail(error)
    try:
        recipe = make_recipe(size.value)
        if data and metrics and metrics.exists() and _is_data(metrics, data):
            raise InputError(f"--metrics would overwrite the data in {metrics}")
        run = Run(recipe, baseline, checkpoint)
        place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU (no GPU found)"
        together = f", in {ranks.count()} ranks" if ranks.count() > 1 else ""
        say(f"Training {recipe.title}. Running {path} on {place}{together}.")
        if run.step:
            say(f"Resuming after step {run.step}.")
        with open(metrics or os.devnull, "w", encoding="utf-8") as log:
            _train(run, steps or recipe.steps, log)
    except InputError as error:
        fail(error)
    except OSError as error:
        fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")
    except torch.OutOfMemoryError:
        fail(f"the {size} model does not fit in the GPU's free memory; try a smaller --size")
    _summarize(run)


def _is_data(file: Path, data: Path) -> bool:
    """Anything in a folder of data may be part of it, except an earlier run's metrics."""
    folder = data.parent if data.suffix in (".yaml", ".yml") else data
    return file.samefile(data) or (file.resolve().is_relative_to(folder.resolve()) and file.suffix != ".jsonl")


def _log_steps(run: Run, steps: range, log: TextIO) -> None:
    keys = {"torchweld": "loss", "baseline": "baseline_loss"}
    for step in steps:
        losses = {keys[name]: track.losses[step - 1] for name, track in run.tracks.items()}
        print(json.dumps({"step": step, **losses}), file=log)
    log.flush()


def _train(run: Run, steps: int, log: TextIO) -> None:
    _log_steps(run, range(1, run.step + 1), log)
    ours = run.tracks["torchweld"]
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=max(steps, run.step), completed=run.step)
        for stretch in run.train(steps):
            _log_steps(run, stretch, log)
            status = f"loss {statistics.fmean(ours.losses[-10:]):.3f}  {ours.units_per_second:,.0f} {run.recipe.unit}/s"
            progress.update(task, completed=run.step, description=status)


def _summarize(run: Run) -> None:
    on_gpu = run.device.type == "cuda"
    batches = run.recipe.held_out()
    held_out = {name: track.learner.evaluate(batches) for name, track in run.tracks.items()}
    headings = [f"held-out {figure}" for figure in held_out["torchweld"]] + [f"{run.recipe.unit}/s"]
    table = Table("", "first loss", "last loss", *headings, *["peak memory"] * on_gpu, box=None)
    for name, track in run.tracks.items():
        losses = track.losses[0], statistics.fmean(track.losses[-10:]), *held_out[name].values()
        figures = [
            *(f"{loss:.3f}" for loss in losses),
            f"{track.units_per_second:,.0f}" if track.timed_units else "-",
        ]
        table.add_row(name, *figures, *[f"{track.peak_gpu_bytes / 2**30:.2f} GiB"] * on_gpu)
    console.print(table)
    if run.data_seconds > 1:
        say(f"the speeds leave out {run.data_seconds:.0f} s of waiting for data")
    if not on_gpu and sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        say(f"peak memory of this process: {peak / 2**30:.2f} GiB")
    speeds = [track.units_per_second for track in run.tracks.values()]
    if len(speeds) < 2 or not all(speeds):
        return
    if run.uncaptured is None:
        say(f"speed-up over plain torch: {speeds[0] / speeds[1]:.2f}x")
        return
    if run.uncaptured.timed_units:
        say(f"speed-up over plain torch, neither in a CUDA graph: {run.uncaptured.units_per_second / speeds[1]:.2f}x")
    say(f"speed-up with ours in a CUDA graph, as in the table, and plain torch in none: {speeds[0] / speeds[1]:.2f}x")
