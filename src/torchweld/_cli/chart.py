"""`torchweld chart`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from torchweld._cli.output import fail, say
from torchweld._core.files import replacing


def chart(
    report: Annotated[Path, typer.Argument(help="A file that `torchweld bench --json` wrote.")],
    picture: Annotated[Path, typer.Argument(help="The .svg, .png or .pdf file to write.")],
    steps: Annotated[bool, typer.Option("--steps", help="Draw only the whole training steps, as bars.")] = False,
) -> None:
    """Draw a benchmark report: every case against every peer, wins and losses."""
    if importlib.util.find_spec("matplotlib") is None:
        fail("charts need matplotlib: pip install matplotlib")
    from torchweld._bench import step_chart
    from torchweld._bench.chart import FORMATS, draw, read_report, render

    format = picture.suffix.lower().removeprefix(".")
    if format not in FORMATS:
        fail(f"cannot write {picture}: its name must end in one of .{', .'.join(FORMATS)}")
    try:
        drawing = render(read_report(report), format, step_chart.draw if steps else draw)
        with replacing(picture) as file:
            file.write(drawing)
    except (OSError, ValueError) as error:
        fail(error)
    say(f"Wrote {picture}.")
