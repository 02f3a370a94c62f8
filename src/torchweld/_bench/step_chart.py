"""Draws the whole training steps of a report as one small picture, by wall time."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from torchweld._bench.benchmark import OURS
from torchweld._bench.chart import Comparison, Report

_PREFIX = "step-"
_BARS = {
    "eager": ("eager torch", "#d0d0d0"),
    "compile": ("torch.compile", "#8a8a8a"),
    "compile-graphs": ("torch.compile with CUDA graphs", "#444444"),
    "liger": ("Liger", "#f2c230"),
    "torchao": ("torchao, compiled", "#d98a4a"),
    OURS: (OURS, "#3a86c8"),
}
_BAR_WIDTH = 0.19


def draw(report: Report) -> Figure:
    steps = [case for case in report.comparisons if case.case.startswith(_PREFIX) and "eager" in case.ratios]
    if not steps:
        raise ValueError("the report has no whole step that was timed beside eager torch")
    steps.sort(key=lambda step: (-step.lead, step.case))
    figure = Figure((10, 3.5), layout="constrained")
    axes = figure.subplots()
    for place, step in enumerate(steps):
        _draw_step(axes, place, step)
    axes.set_xticks(range(len(steps)), [step.case.removeprefix(_PREFIX) for step in steps])
    axes.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.set(ylabel="speed over eager torch", xlim=(-0.6, len(steps) - 0.4), axisbelow=True)
    axes.margins(y=0.1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(axis="y", color="#e8e8e8", linewidth=0.6)
    title = "Whole training steps by wall time. Each figure is our speed over the fastest peer's."
    figure.suptitle(f"{title}\n{report.setting}", fontsize=11, linespacing=1.5)
    drawn = {OURS}.union(*(step.ratios for step in steps))
    keys = [Patch(color=color, label=label) for name, (label, color) in _BARS.items() if name in drawn]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _draw_step(axes: Axes, place: int, step: Comparison) -> None:
    times = step.ratios | {OURS: 1.0}
    names = [name for name in _BARS if name in times]
    offsets = [place + (index - (len(names) - 1) / 2) * _BAR_WIDTH for index in range(len(names))]
    speeds = [times["eager"] / times[name] for name in names]
    bars = axes.bar(offsets, speeds, _BAR_WIDTH, color=[_BARS[name][1] for name in names])
    axes.bar_label(bars, [f"{step.lead:.2f}\N{MULTIPLICATION SIGN}" * (name == OURS) for name in names], padding=2)
