"""`torchweld warm`."""

import importlib
import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from torchweld._cli.output import require_kernels, say
from torchweld._cli.profile import read_script
from torchweld._profile.script import run_script
from torchweld._profile.steps import Steps


def warm(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGUMENT]...", show_default=False)],
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps to run before ending the script.")] = 2,
) -> None:
    """Run a script's first steps, so that later runs find its kernels compiled. Options go before SCRIPT."""
    script = Path(command[0])
    source = read_script(script)
    require_kernels()
    taken = itertools.count(1)

    def end_when_done() -> None:
        if next(taken) >= steps:
            sys.exit()

    status = run_script(script, source, command[1:], Steps(end_when_done).watching())
    if not status:
        cache = Path(importlib.import_module("triton").knobs.cache.dir)
        kernels = len(list(cache.glob("*/*.cubin")))
        say(f"{cache} holds {kernels} compiled kernels. Keep it at that path, or copy it to that path elsewhere.")
    sys.exit(status)
