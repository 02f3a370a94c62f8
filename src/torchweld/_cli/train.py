"""`torchweld train`."""

import contextlib
import enum
import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, BinaryIO

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from torchweld._cli.guards import check_output, one_line_errors
from torchweld._cli.output import console, fail, say
from torchweld._core.backend import use_kernels
from torchweld._core.files import writing_to
from torchweld._recipes import ranks
from torchweld._recipes.bert import BertRecipe
from torchweld._recipes.checkpoint import NAME
from torchweld._recipes.dlrm import DlrmRecipe
from torchweld._recipes.recipe import InputError, Options, Recipe
from torchweld._recipes.sparse_lm import SparseLmRecipe
from torchweld._recipes.training import Run

app = typer.Typer(help="Train a model on torchweld's kernels.", no_args_is_help=True)
_NOTABLE_WAIT = 0.05  # Of the time.


class SizeName(enum.StrEnum):
    tiny = "tiny"
    base = "base"
    large = "large"


class ModelName(enum.StrEnum):
    transformer = "transformer"
    lstm = "lstm"


class Counts(enum.StrEnum):
    raw = "raw"
    transformed = "transformed"


_Text = Annotated[Path | None, typer.Option(help="A UTF-8 text file.", show_default="Python's manual")]
_TextSteps = Annotated[int | None, typer.Option(min=1, show_default="300 for tiny, else 1000")]
_Size = Annotated[SizeName | None, typer.Option(show_default="base on a GPU, else tiny")]
_Baseline = Annotated[bool, typer.Option("--baseline", help="Also train the plain-torch twin.")]
_Metrics = Annotated[Path | None, typer.Option(help="Write each step's loss here, as JSON lines.")]
_Checkpoint = Annotated[Path | None, typer.Option(help="Save to this folder, and resume from it.")]
_HeldOut = Annotated[Path | None, typer.Option(help="Evaluate on this.", show_default="a tenth of the data")]
_Lr = Annotated[float | None, typer.Option(help="The peak learning rate.", show_default="by size")]
_Batch = Annotated[int | None, typer.Option(min=1, max=2**24, help="Over all ranks.", show_default="by size")]
_Warmup = Annotated[int | None, typer.Option(min=1, help="Steps up to the peak rate.", show_default="by size")]
_Fp8 = Annotated[bool, typer.Option("--fp8", help="Multiply in FP8 in the transformer's layers.")]


@app.command()
def bert(
    data: _Text = None,
    size: _Size = None,
    steps: _TextSteps = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
    held_out: _HeldOut = None,
    lr: _Lr = None,
    batch: _Batch = None,
    warmup: _Warmup = None,
    fp8: _Fp8 = False,
) -> None:
    """Train a masked language model on a text, with bytes as tokens."""
    options = Options(_size(size), data, held_out, lr, batch, warmup, steps, fp8=fp8)
    _run(BertRecipe, options, baseline, metrics, checkpoint)


@app.command()
def dlrm(
    data: Annotated[Path | None, typer.Option(help="A Criteo file or folder.", show_default="synthetic")] = None,
    size: _Size = None,
    steps: Annotated[int | None, typer.Option(min=1, show_default="600 for tiny, else 2000")] = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
    table_rows: Annotated[
        int | None, typer.Option(min=1, max=2**40, help="The most rows of a table.", show_default="by size")
    ] = None,
    counts: Annotated[Counts, typer.Option(help="Raw counts get a logarithm, transformed ones none.")] = Counts.raw,
    held_out: _HeldOut = None,
    lr: _Lr = None,
    batch: _Batch = None,
    warmup: _Warmup = None,
) -> None:
    """Train NVIDIA's DLRM to predict clicks."""
    recipe = functools.partial(DlrmRecipe, table_rows=table_rows, counts_are_raw=counts == Counts.raw)
    _run(recipe, Options(_size(size), data, held_out, lr, batch, warmup, steps), baseline, metrics, checkpoint)


@app.command()
def sparse_lm(
    data: _Text = None,
    size: _Size = None,
    steps: _TextSteps = None,
    baseline: _Baseline = False,
    metrics: _Metrics = None,
    checkpoint: _Checkpoint = None,
    model: Annotated[ModelName, typer.Option(help="What is block-sparse.")] = ModelName.transformer,
    held_out: _HeldOut = None,
    lr: _Lr = None,
    batch: _Batch = None,
    warmup: _Warmup = None,
    fp8: _Fp8 = False,
) -> None:
    """Train a block-sparse model to predict the next byte of a text."""
    recipe = functools.partial(SparseLmRecipe, kind=model.value)
    options = Options(_size(size), data, held_out, lr, batch, warmup, steps, fp8=fp8)
    _run(recipe, options, baseline, metrics, checkpoint)


def _size(chosen: SizeName | None) -> str:
    return (chosen or (SizeName.base if torch.cuda.is_available() else SizeName.tiny)).value


def _run(
    make_recipe: Callable[..., Recipe],
    options: Options,
    baseline: bool,
    metrics: Path | None,
    checkpoint: Path | None,
) -> None:
    with ranks.joined() as device, one_line_errors("try a smaller --size or --batch"):
        if ranks.rank():
            console.quiet, metrics = True, None
        if options.lr is not None and not 0 < options.lr < math.inf:
            raise InputError(f"--lr must be positive and finite, got {options.lr}")
        if metrics:
            check_output("--metrics", metrics, options.data, options.held_out, checkpoint and checkpoint / NAME)
        where = _where(device)
        run = Run(functools.partial(make_recipe, device=device), options, baseline, checkpoint)
        steps = options.steps or run.recipe.steps
        say(f"Training {run.recipe.title}. Running {where}.")
        for line in (*run.recipe.notes, *run.cautions(steps)):
            say(line)
        if run.step:
            say(f"Resuming after step {run.step}.")
        _train(run, steps, metrics)
        _summarize(run)


def _where(device: torch.device) -> str:
    try:
        path = "torchweld's kernels" if use_kernels(torch.empty(0, device=device)) else "the reference path"
    except (ValueError, RuntimeError) as error:
        fail(error)
    place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU (no GPU found)"
    return f"{path} on {place}" + (f", in {ranks.count()} ranks" if ranks.count() > 1 else "")


def _log_steps(run: Run, steps: range, log: BinaryIO | None) -> None:
    if log is None:
        return
    keys = {"torchweld": "loss", "baseline": "baseline_loss"}
    records = (
        {"step": step, **{keys[name]: track.losses[step - 1] for name, track in run.tracks.items()}} for step in steps
    )
    with writing_to(Path(log.name)):
        lines = "".join(f"{json.dumps(record)}\n" for record in records).encode()
        while lines:  # Unbuffered, so that a full disk fails here, and not again on closing.
            lines = lines[log.write(lines) :]


def _train(run: Run, steps: int, metrics: Path | None) -> None:
    ours, first, start = run.tracks["torchweld"], run.step, time.perf_counter()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    with (
        metrics.open("wb", buffering=0) if metrics else contextlib.nullcontext() as log,
        Progress(*columns, console=console) as progress,
    ):
        _log_steps(run, range(1, run.step + 1), log)
        task = progress.add_task("", total=max(steps, run.step), completed=run.step)
        for stretch in run.train(steps):
            _log_steps(run, stretch, log)
            status = f"loss {statistics.fmean(ours.losses[-10:]):.3f}  {ours.units_per_second:,.0f} {run.recipe.unit}/s"
            progress.update(task, completed=run.step, description=status)
    if run.step > first and len(run.tracks) == 1:
        seconds = time.perf_counter() - start
        speed = f"{(run.step - first) * run.recipe.units_per_step / seconds:,.0f} {run.recipe.unit}/s"
        say(f"{run.step - first:,} steps took {seconds:.1f} s with the first steps and any saving: {speed}")


def _summarize(run: Run) -> None:
    on_gpu = run.device.type == "cuda"
    held_out = {name: track.learner.evaluate(run.recipe.held_out()) for name, track in run.tracks.items()}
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
    ours = run.tracks["torchweld"]
    if ours.timed_units and (wait := 1 - ours.units_per_second / ours.units_per_step_second) > _NOTABLE_WAIT:
        speed = f"{ours.units_per_step_second:,.0f} {run.recipe.unit}/s"
        say(f"{wait:.0%} of that time was spent waiting for data; our steps alone ran at {speed}")
    if not on_gpu and sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        say(f"peak memory of this process: {peak / 2**30:.2f} GiB")
    speeds = [track.units_per_step_second for track in run.tracks.values()]
    if len(speeds) < 2 or not all(speeds):
        return
    if run.uncaptured is None:
        say(f"speed-up over plain torch: {speeds[0] / speeds[1]:.2f}x")
        return
    if run.uncaptured.timed_units:
        ratio = run.uncaptured.units_per_step_second / speeds[1]
        say(f"speed-up over plain torch, neither in a CUDA graph: {ratio:.2f}x")
    say(f"speed-up with ours in a CUDA graph, as in the table, and plain torch in none: {speeds[0] / speeds[1]:.2f}x")
