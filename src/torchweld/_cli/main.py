"""The `torchweld` command."""

from typing import Annotated

import typer

from torchweld import __version__
from torchweld._cli import bench, chart, doctor, launch, predict, profile, train, warm

app = typer.Typer(
    help="Fused GPU kernels for training in PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(train.app, name="train")
app.command()(predict.predict)
app.command(context_settings={"allow_interspersed_args": False})(launch.launch)
app.command(context_settings={"allow_interspersed_args": False})(profile.profile)
app.command(context_settings={"allow_interspersed_args": False})(warm.warm)
app.command()(bench.bench)
app.command()(bench.sweep)
app.command()(chart.chart)
app.command()(doctor.doctor)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"torchweld {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and stop.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Launchers pass `--local_rank` first. The recipes read LOCAL_RANK instead."""
