"""`torchweld train`."""

import enum
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Annotated, TextIO

import torch
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from torchweld._cli.output import console, fail, say
from torchweld._core.backend import use_kernels
from torchweld._recipes.text import InputError, load_corpus
from torchweld._recipes.training import Run

app = typer.Typer(help="Train a model on torchweld's kernels.", no_args_is_help=True)


class SizeName(enum.StrEnum):
    tiny = "tiny"
    base = "base"
    large = "large"


@app.command()
def bert(
    data: Annotated[Path | None, typer.Option(help="A UTF-8 text file.", show_default="Python's manual")] = None,
    size: Annotated[SizeName | None, typer.Option(show_default="base on a GPU, else tiny")] = None,
    steps: Annotated[int | None, typer.Option(min=1, show_default="300 for tiny, else 1000")] = None,
    baseline: Annotated[bool, typer.Option("--baseline", help="Also train the plain-torch twin.")] = False,
    metrics: Annotated[Path | None, typer.Option(help="Write each step's loss here, as JSON lines.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Save to this folder, and resume from it.")] = None,
) -> None:
    """Train a masked language model on a text, with bytes as tokens."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size = size or (SizeName.base if device.type == "cuda" else SizeName.tiny)
    try:
        path = "torchweld's kernels" if use_kernels(torch.empty(0, device=device)) else "the reference path"
    except (ValueError, RuntimeError) as error:
        fail(error)
    try:
        corpus = load_corpus(data, device)
        if data and metrics and metrics.exists() and metrics.samefile(data):
            raise InputError(f"--metrics would overwrite the data in {data}")
        run = Run(corpus, size.value, baseline, checkpoint)
        place = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU (no GPU found)"
        say(f"Training BERT-{size} on {len(corpus.train):,} bytes of text. Running {path} on {place}.")
        if run.step:
            say(f"Resuming after step {run.step}.")
        with open(metrics or os.devnull, "w", encoding="utf-8") as log:
            _train(run, steps or run.size.steps, log)
    except InputError as error:
        fail(error)
    except OSError as error:
        fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")
    except torch.OutOfMemoryError:
        fail(f"BERT-{size} does not fit in the GPU's free memory; try a smaller --size")
    _summarize(run)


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
            status = f"loss {statistics.fmean(ours.losses[-10:]):.3f}  {ours.tokens_per_second:,.0f} tokens/s"
            progress.update(task, completed=run.step, description=status)


def _summarize(run: Run) -> None:
    on_gpu = run.device.type == "cuda"
    table = Table("", "first loss", "last loss", "held-out loss", "tokens/s", *["peak memory"] * on_gpu, box=None)
    for name, track in run.tracks.items():
        losses = track.losses[0], statistics.fmean(track.losses[-10:]), run.held_out_loss(track)
        figures = [
            *(f"{loss:.3f}" for loss in losses),
            f"{track.tokens_per_second:,.0f}" if track.timed_tokens else "-",
        ]
        table.add_row(name, *figures, *[f"{track.peak_gpu_bytes / 2**30:.2f} GiB"] * on_gpu)
    console.print(table)
    if not on_gpu and sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        say(f"peak memory of this process: {peak / 2**30:.2f} GiB")
    speeds = [track.tokens_per_second for track in run.tracks.values()]
    if len(speeds) == 2 and all(speeds):
        say(f"speed-up over plain torch: {speeds[0] / speeds[1]:.2f}x")
