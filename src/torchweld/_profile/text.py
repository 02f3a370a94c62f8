"""A report as tables for a terminal."""

import collections
import io
import re
import shutil
from collections.abc import Callable, Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

from torchweld._profile.report import Report, Row

_FIGURES = ("fwd ms", "bwd ms", "all ms", "time", "MB", "GFLOP")
_GPU_FIGURES = ("of limit", "wait ms")
_WORTH_REPLACING = 0.01  # A share of the time.


def _time(rows: Iterable[Row]) -> float:
    return sum(row.time_us for row in rows)


def _groups(rows: Iterable[Row], key: Callable[[Row], str]) -> list[tuple[str, list[Row]]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return sorted(groups.items(), key=lambda group: -_time(group[1]))


def _layers_as_one(rows: Sequence[Row]) -> Callable[[Row], str]:
    """The numbers of repeated blocks become `*`. That of a layer with no parts stays, as in a plain Sequential."""
    paths = [row.module.split(".") for row in rows]
    blocks = {".".join(path[:end]) for path in paths for end in range(1, len(path))}

    def name(row: Row) -> str:
        pattern = r"(?<=\.)\d+(?=\.|$)" if row.module in blocks else r"(?<=\.)\d+(?=\.)"
        return re.sub(pattern, "*", row.module) or "(no module)"

    return name


def _shown(name: str, width: int) -> str:
    """With no control codes, and cut in the middle, since a path's end says the most."""
    name = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)
    return name if len(name) <= width else f"{name[: width // 4]}…{name[width // 4 + 1 - width :]}"


def _figures(rows: Sequence[Row], report: Report, total: float) -> list[str]:
    size, flops = sum(row.bytes or 0 for row in rows), sum(row.flops or 0 for row in rows)
    phases = (_time(row for row in rows if row.phase == phase) for phase in ("forward", "backward"))
    cells = [f"{time / 1e3:,.2f}" if time else "" for time in phases]
    cells += [f"{_time(rows) / 1e3:,.2f}", f"{_time(rows) / total:.0%}"]
    cells += [f"{size / 1e6:,.1f}" if size else "", f"{flops / 1e9:,.1f}" if flops else ""]
    if report.card is None:
        return cells
    rated = [row for row in rows if row.share_of_limit is not None]
    floor = sum(row.time_us * (row.share_of_limit or 0) for row in rated)
    share = f"{floor / _time(rated):.0%}" if 2 * _time(rated) > _time(rows) else ""
    return [*cells, share, f"{sum(row.wait_us or 0 for row in rows) / 1e3:,.2f}"]


def _heading(report: Report) -> list[str]:
    steps = f" over {report.steps} optimizer step{'s' * (report.steps > 1)}" if report.steps else ""
    span, busy = f"{report.span_us / 1e3:,.1f} ms{steps}", f"{report.busy_us / 1e3:,.1f} ms"
    if report.card is None:
        return [f"No GPU work was recorded, so these are CPU times: {busy} in ops, of {span}."]
    wait = sum(row.wait_us or 0 for row in report.rows)
    lines = [f"{report.card}: {span}. The GPU worked for {busy}, and waited on the host for {wait / 1e3:,.1f} ms."]
    if report.bytes_per_second:
        rates = (f"{rate / 1e12:,.0f} TFLOP/s in {name}" for name, rate in sorted(report.flops_per_second.items()))
        lines.append(
            f"Its limits, as measured now: {', '.join([f'{report.bytes_per_second / 1e12:.2f} TB/s', *rates])}."
        )
    return lines


def _advice(report: Report, total: float) -> list[str]:
    lines = []
    for replacement, rows in _groups((row for row in report.rows if row.replacement), lambda row: row.replacement):
        if _time(rows) >= _WORTH_REPLACING * total:
            places = _groups(rows, lambda row: row.module_type or row.op)
            names = ", ".join(_shown(name, 40) for name, _ in places[:2]) + ", …" * (len(places) > 2)
            lines.append(f"{_time(rows) / total:4.0%}  torchweld.{replacement}: {names}")
    what = "What would replace the costly ops" + " on a GPU" * (report.card is None)
    lines = ["", f"{what}, and their share of the time:", *lines] if lines else []
    return [*lines, "", *report.options] if report.options else lines


def render(report: Report, top: int) -> str:
    if not (total := _time(report.rows)):
        return "\n".join(["No op was recorded.", *report.notes])
    width = max(shutil.get_terminal_size((120, 0)).columns, 100)
    text = io.StringIO()
    console = Console(file=text, width=2 * width, markup=False, emoji=False, highlight=False, color_system=None)
    figures = (*_FIGURES, *(_GPU_FIGURES if report.card else ()))

    for title, key in (("Module", _layers_as_one(report.rows)), ("Op", lambda row: row.op)):
        table = Table(title, *(Column(name, justify="right") for name in figures), box=None, pad_edge=False)
        groups = _groups(report.rows, key)
        if rest := groups[top:]:
            groups[top:] = [(f"({len(rest)} more)", [row for _, rows in rest for row in rows])]
        for name, rows in groups:
            table.add_row(_shown(name, width - 72), *_figures(rows, report, total))
        console.print()
        console.print(table)
    tables = [line.rstrip() for line in text.getvalue().splitlines()]
    return "\n".join([*_heading(report), *report.notes, *tables, *_advice(report, total)])
