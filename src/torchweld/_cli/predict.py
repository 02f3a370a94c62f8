"""`torchweld predict`."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from torchweld._cli.guards import check_output, one_line_errors
from torchweld._cli.output import say
from torchweld._recipes import predictions
from torchweld._recipes.checkpoint import NAME


def predict(
    checkpoint: Annotated[Path, typer.Option(help="The folder that `torchweld train --checkpoint` wrote.")],
    data: Annotated[Path, typer.Option(help="Click logs, with or without labels, or lines of text.")],
    output: Annotated[Path, typer.Option(help="CSV for clicks, and JSON lines for text.")],
) -> None:
    """Write a trained recipe's predictions for each row or line of a file."""
    saved = checkpoint / NAME if checkpoint.is_dir() else checkpoint
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with one_line_errors("free some memory"):
        check_output("--output", output, data, saved)
        count = predictions.write(saved, data, output, device, say)
    say(f"Wrote {count:,} predictions to {output}.")
