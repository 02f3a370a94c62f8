"""The `torchweld` command."""

from typing import Annotated

import typer

from torchweld._cli import bench, chart, doctor, launch, profile, train, warm

app = typer.Typer(
    help="Fused GPU kernels for training in PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(train.app, name="train")
app.command(context_settings={"allow_interspersed_args": False})(launch.launch)
app.command(context_settings={"allow_interspersed_args": False})(profile.profile)
app.command(context_settings={"allow_interspersed_args": False})(warm.warm)
app.command()(bench.bench)
app.command()(bench.sweep)
app.command()(chart.chart)
app.command()(doctor.doctor)


@app.callback()
def _ignore_local_rank(local_rank: Annotated[int, typer.Option("--local_rank", hidden=True)] = 0) -> None:
    """Launchers pass it first. The recipes read LOCAL_RANK instead."""
