"""A recording's rows, with the share of the card's limit that each reached."""

import collections
import dataclasses
from typing import NamedTuple

import torch

from torchweld._profile import limits
from torchweld._profile.advice import Adviser
from torchweld._profile.attribution import Tally, Totals


class Row(NamedTuple):
    """All the calls of one op in one module and phase. What is not known is None."""

    module: str
    module_type: str
    op: str
    phase: str
    calls: int
    time_us: float
    wait_us: float | None
    bytes: int | None
    flops: int | None
    share_of_limit: float | None
    replacement: str


@dataclasses.dataclass
class Report:
    rows: list[Row]
    steps: int
    span_us: float
    busy_us: float
    card: str | None = None  # None if the times are the CPU's.
    bytes_per_second: float | None = None
    flops_per_second: dict[str, float] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    options: list[str] = dataclasses.field(default_factory=list)


def build(totals: Totals, steps: int, adviser: Adviser) -> Report:
    report = Report([], steps, totals.span / 1e3, totals.busy / 1e3, options=adviser.options())
    rates: dict[limits.Precision, float] = {}
    if totals.device is not None:
        report.card = torch.cuda.get_device_name(totals.device)
        used = {precision for tally in totals.tallies.values() for *_, flops in tally.known for precision in flops}
        try:
            rates = {precision: limits.flops_per_second(totals.device, precision) for precision in used}
            report.bytes_per_second = limits.bytes_per_second(totals.device)
        except RuntimeError as error:  # The program has filled the card's memory, or left it in a state of error.
            report.notes.append(f"The card's limits could not be measured: {str(error).splitlines()[0]}")
        report.flops_per_second = {str(key).removeprefix("torch."): rate for key, rate in rates.items()}
    neighbours = collections.defaultdict(set)
    for key in totals.tallies:
        neighbours[key.place].add(key.op)
    for key, tally in totals.tallies.items():
        report.rows.append(
            Row(
                key.place.path, key.place.kind, key.op, key.phase, tally.calls, tally.time / 1e3,
                tally.wait / 1e3 if report.card else None,
                sum(size for _, size, _ in tally.known) if tally.known else None,
                sum(sum(flops.values()) for *_, flops in tally.known) or None,
                _share(tally, report.bytes_per_second, rates), adviser.replacement(key, neighbours[key.place]),
            )
        )  # fmt: skip
    report.rows.sort(key=lambda row: (-row.time_us, row.module, row.op, row.phase))
    return report


def _share(tally: Tally, bandwidth: float | None, rates: dict[limits.Precision, float]) -> float | None:
    """The least time that the calls could take, each held by memory or by arithmetic, over the time they took."""
    taken = sum(time for time, *_ in tally.known) / 1e9
    if not (bandwidth and taken):
        return None
    floors = (
        max(size / bandwidth, sum(count / rates[precision] for precision, count in flops.items()))
        for _, size, flops in tally.known
    )
    return sum(floors) / taken
