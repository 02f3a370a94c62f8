"""The `torchweld` command."""

import typer

from torchweld._cli import bench, doctor, train

app = typer.Typer(
    help="Fused GPU kernels for training in PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(train.app, name="train")
app.command()(bench.bench)
app.command()(doctor.doctor)
