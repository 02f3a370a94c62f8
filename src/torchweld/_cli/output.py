"""How the command prints. Markup is off, so that a file name is never read as formatting."""

from typing import NoReturn

import typer
from rich.console import Console

console = Console(markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    console.print(line, soft_wrap=True)


def fail(problem: object) -> NoReturn:
    typer.echo(f"error: {problem}", err=True)
    raise typer.Exit(1)
