"""How the command prints. Markup is off, so that a file name is never read as formatting."""

from typing import NoReturn

import torch
import typer
from rich.console import Console

from torchweld._core.backend import requested_backend, triton_problem

console = Console(markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    console.print(line, soft_wrap=True)


def fail(problem: object) -> NoReturn:
    typer.echo(f"error: {problem}", err=True)
    raise typer.Exit(1)


def require_kernels() -> None:
    if not torch.cuda.is_available():
        fail("this needs a GPU, and torch finds none; run `torchweld doctor`")
    if triton_problem() or requested_backend() == "torch":
        fail("this needs the kernels, and the reference path is in use; run `torchweld doctor`")
