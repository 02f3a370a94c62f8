"""`torchweld profile`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from torchweld._cli.output import fail, say
from torchweld._profile.script import DEFAULT_STEPS, ScriptProfile, run_script


def read_script(script: Path) -> bytes:
    try:
        return script.read_bytes()
    except OSError as error:
        fail(f"cannot read the script {script}: {error.strerror}")


def profile(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENT]...", show_default=False)],
    skip: Annotated[
        int | None,
        typer.Option(min=0, help="Optimizer steps to run before recording.", show_default="leave out the first"),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Optimizer steps to record, and then end the script.",
            show_default=f"record {DEFAULT_STEPS}, and let it run on",
        ),
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each module, op and phase to this file.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file; .gz compresses it.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Lines in each table.")] = 15,
) -> None:
    """Run a Python script, and show where its GPU time goes and what would shorten it. Options go before SCRIPT."""
    script = Path(command[0])
    source = read_script(script)
    try:
        recording = ScriptProfile(say, top, skip, steps, csv=csv, trace=trace)
    except ValueError as error:
        fail(error)
    if any(path.exists() and path.samefile(script) for path in (csv, trace) if path):
        fail(f"the results would overwrite the script {script}")
    status = run_script(script, source, command[1:], recording)
    if recording.failure:
        fail(f"cannot write the results: {recording.failure}")
    sys.exit(status)
