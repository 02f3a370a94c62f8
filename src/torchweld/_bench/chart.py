"""Draws a report of `torchweld bench` as one picture: every case, against every peer."""

import dataclasses
import io
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchweld._bench.benchmark import OURS

_CLOCKS = {"wall": "Wall time", "kernel": "Kernel time"}
_WIN, _TIE, _LOSS = "#3a86c8", "#8a8a8a", "#d1491b"
_MARKS: dict[str, dict[str, Any]] = {
    "eager": {"label": "eager torch", "marker": "o", "markerfacecolor": "white"},
    "compile": {"label": "torch.compile", "marker": "D", "markerfacecolor": "#222222", "markersize": 4},
    "liger": {"label": "Liger", "marker": "^", "markerfacecolor": "#f2c230"},
    "other": {"label": "another peer", "marker": "s", "markerfacecolor": "#bbbbbb", "markersize": 4.5},
}
_MARK: dict[str, Any] = {"linestyle": "none", "markeredgecolor": "#222222", "markeredgewidth": 0.7, "markersize": 5.5}
_ROWS_IN_ONE_COLUMN, _MOST_TICKS = 16, 7
# Names stay text, and one report always gives the same file.
_STYLE: Any = {"font.size": 9, "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": OURS}
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "png": {}, "pdf": {"CreationDate": None}}
FORMATS = tuple(_UNDATED)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One case. `ratios` has each peer's time over ours."""

    case: str
    clock: str
    ratios: dict[str, float]

    @property
    def fastest_peer(self) -> str:
        return min(self.ratios, key=self.ratios.__getitem__)

    @property
    def lead(self) -> float:
        """Rounded as it is printed, so that 1.00 is neither a win nor a loss."""
        return round(self.ratios[self.fastest_peer], 2)


@dataclasses.dataclass(frozen=True)
class Report:
    setting: str
    comparisons: list[Comparison]
    without_peer: list[str]


def read_report(file: Path) -> Report:
    try:
        report = json.loads(file.read_bytes())
        cases = [_comparison(name, entry) for name, entry in _field(report, "cases", dict, "it").items()]
        setting = f"{_field(report, 'device', str, 'it')}, torch {_field(report.get('versions'), 'torch', str, 'it')}"
    except ValueError as error:
        reason = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError | UnicodeError) else error
        raise ValueError(f"{file} is not a report of `torchweld bench --json`: {reason}") from None
    if not any(case.ratios for case in cases):
        raise ValueError(f"{file} has no case that was timed beside a peer")
    return Report(setting, [case for case in cases if case.ratios], [case.case for case in cases if not case.ratios])


def _field(record: Any, key: str, kind: type, owner: str) -> Any:
    if not isinstance(record, dict) or not isinstance(record.get(key), kind):
        raise ValueError(f"{owner} has no {key!r} {'object' if kind is dict else 'string'}")
    return record[key]


def _comparison(name: str, entry: Any) -> Comparison:
    times, clock = _field(entry, "us", dict, f"case {name!r}"), _field(entry, "clock", str, f"case {name!r}")
    if clock not in _CLOCKS:
        raise ValueError(f"the clock of case {name!r} must be 'wall' or 'kernel', got {clock!r}")
    # The floor is no program, and a name that starts with ours is another way to run ours.
    peers = [contender for contender in sorted(times) if contender != "floor" and not contender.startswith(OURS)]
    for contender in (OURS, *peers):
        time = times.get(contender)
        if type(time) not in (int, float) or not 0 < time < math.inf:
            raise ValueError(f"the time of {contender!r} in case {name!r} must be a positive number, got {time!r}")
    return Comparison(name, clock, {peer: times[peer] / times[OURS] for peer in peers})


def draw(report: Report) -> Figure:
    columns = _columns(report.comparisons)
    height = max(map(len, columns))
    ratios = [ratio for comparison in report.comparisons for ratio in comparison.ratios.values()]
    limits = min(*ratios, 0.6) / 1.2, max(*ratios, 2) * 1.2

    figure = Figure((10, 1.9 + 0.21 * height), layout=ConstrainedLayoutEngine(wspace=0.05, w_pad=0.12, h_pad=0.08))
    for axes, rows in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        _draw_scale(axes, limits, height)
        _draw_rows(axes, rows)
    unmatched = f". No peer: {', '.join(report.without_peer)}" if report.without_peer else ""
    title = f"{OURS} against each case's fastest peer\n{_score(report.comparisons)}\n{report.setting}{unmatched}"
    figure.suptitle(title, fontsize=11, linespacing=1.5, wrap=True)
    kinds = {_kind(peer) for comparison in report.comparisons for peer in comparison.ratios}
    bars = [Patch(color=_WIN, label="ahead of the fastest peer"), Patch(color=_LOSS, label="behind it")]
    marks = [Line2D([], [], **_MARK | mark) for kind, mark in _MARKS.items() if kind in kinds]
    figure.legend(handles=[*bars, *marks], loc="outside lower center", ncols=6, frameon=False)
    return figure


def render(report: Report, format: str, figure_of: Callable[[Report], Figure] = draw) -> bytes:
    picture = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure_of(report).savefig(picture, format=format, dpi=150, metadata=_UNDATED[format])
    return picture.getvalue()


def _score(comparisons: list[Comparison]) -> str:
    """Each clock has a tally of its own, since a win by kernel time may be a loss by wall time."""
    scores = []
    for clock, heading in _CLOCKS.items():
        leads = [comparison.lead for comparison in comparisons if comparison.clock == clock]
        tally = {"ahead": sum(lead > 1 for lead in leads), "level": leads.count(1)}
        tally["behind"] = sum(lead < 1 for lead in leads)
        if leads:
            counts = ", ".join(f"{outcome} in {count}" for outcome, count in tally.items() if count)
            scores.append(f"{heading}: {counts}.")
    return " ".join(scores)


def _kind(peer: str) -> str:
    return peer if peer in _MARKS else "other"


def _columns(comparisons: list[Comparison]) -> list[list[Comparison | str]]:
    """Each clock's cases under its heading, best first. A long list is folded, and the heading repeated."""
    order = list(_CLOCKS)
    ranked = sorted(comparisons, key=lambda row: (order.index(row.clock), -row.lead, row.case))
    fold = len(ranked) if len(ranked) <= _ROWS_IN_ONE_COLUMN else len(ranked) // 2
    columns = []
    for part in filter(None, (ranked[:fold], ranked[fold:])):
        rows: list[Comparison | str] = []
        for clock, heading in _CLOCKS.items():
            if cases := [comparison for comparison in part if comparison.clock == clock]:
                rows += [heading, *cases]
        columns.append(rows)
    return columns


def _draw_scale(axes: Axes, limits: tuple[float, float], height: int) -> None:
    axes.set_xscale("log")
    powers = range(math.ceil(math.log2(limits[0])), math.floor(math.log2(limits[1])) + 1)
    ticks = [2.0**power for power in powers if power % math.ceil(len(powers) / _MOST_TICKS) == 0]
    axes.set_xticks(ticks, [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks])
    axes.set(xlim=limits, ylim=(height - 0.4, -0.6), xlabel="the peer's time over ours")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color="#e8e8e8", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.axvspan(limits[0], 1, color=_LOSS, alpha=0.07, linewidth=0)
    axes.axvline(1, color="#222222", linewidth=0.8, zorder=1.5)


def _draw_rows(axes: Axes, rows: list[Comparison | str]) -> None:
    axes.set_yticks(range(len(rows)), [row if isinstance(row, str) else row.case for row in rows])
    for place, (row, label) in enumerate(zip(rows, axes.get_yticklabels(), strict=True)):
        if isinstance(row, str):
            label.set_fontweight("bold")
            continue
        color = _WIN if row.lead > 1 else _LOSS if row.lead < 1 else _TIE
        axes.barh(place, row.ratios[row.fastest_peer] - 1, height=0.62, left=1, color=color)
        for peer, ratio in row.ratios.items():
            axes.plot(ratio, place, **_MARK | _MARKS[_kind(peer)])
        verdict = f"{row.lead:.2f}\N{MULTIPLICATION SIGN} {row.fastest_peer}"
        ink = _LOSS if row.lead < 1 else "black"
        axes.text(1.02, place, verdict, transform=axes.get_yaxis_transform(), va="center", color=ink)
