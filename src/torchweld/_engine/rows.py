"""Runs a rule on the rows of a table that a gradient names, after summing the entries that name the same row.

The rule is as in `rule.py`. Its `t` is the step count and the mean of the row's squared gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.backend import KERNEL_DTYPES, use_kernels
from torchweld._core.precision import compute_dtype, upcast
from torchweld._engine.reference import round_to
from torchweld._engine.rule import Flags, Rule, record_type


class RowGradient(NamedTuple):
    """Entry `i` adds `values[sources[i]] * scales[i]` to row `rows[i]`, or nothing if that is -1."""

    rows: Tensor
    values: Tensor
    sources: Tensor | None = None  # None stands for `i`.
    scales: Tensor | None = None
    winners: Tensor | None = None  # Of the shape of `values`: the one entry that each element goes to.

    def entries(self) -> Tensor:
        """What each entry adds, in plain torch."""
        values, counted = upcast(self.values), self.rows[:, None] >= 0
        if self.sources is not None:
            if len(values) == 0:
                return values.new_zeros(len(self.rows), values.shape[1])
            values = values[self.sources]
        if self.winners is not None:
            winners = self.winners if self.sources is None else self.winners[self.sources]
            counted = counted & (winners == torch.arange(len(self.rows), device=values.device)[:, None])
        return (values if self.scales is None else values * self.scales[:, None].to(values.dtype)).where(counted, 0.0)


class RowUpdate(NamedTuple):
    rule: Rule
    flags: Flags
    target: Tensor
    state: tuple[Tensor, ...] = ()  # Each of the target's shape, or with `flags.rowwise` one value a row.
    step: Tensor | None = None
    numbers: Tensor | None = None
    names: tuple[str, ...] = ()
    unscale: Tensor | None = None
    skip: Tensor | None = None


def _run_reference(gradient: RowGradient, update: RowUpdate) -> None:
    if update.skip is not None and update.skip != 0:
        return
    target, flags, counted = update.target, update.flags, gradient.rows >= 0
    rows, owners = gradient.rows[counted].long().unique(return_inverse=True)
    g = target.new_zeros(len(rows), target.shape[1], dtype=compute_dtype(target.dtype))
    g.index_add_(0, owners, gradient.entries()[counted].to(g.dtype))
    g *= (1 if update.unscale is None else update.unscale) * (-1 if flags.maximize else 1)
    parts = [part[:, None] if flags.rowwise else part for part in update.state]
    t = None if update.step is None else update.step.to(g.dtype), g.square().mean(1, keepdim=True)
    h = record_type(update.names)(*(() if update.numbers is None else update.numbers))
    result, new_state = update.rule(upcast(target[rows]), g, tuple(upcast(part[rows]) for part in parts), t, h, flags)
    seed = update.step.long() if update.step is not None and flags.precision == "stochastic" else None
    target[rows] = round_to(result, target.dtype, seed, 0)
    for part, values in zip(parts, new_state, strict=True):
        part[rows] = values.to(part.dtype)


def update_rows(gradient: RowGradient, update: RowUpdate) -> None:
    """The rows must lie inside the target."""
    tables = update.target, *update.state
    if use_kernels(update.target) and gradient.values.dtype in KERNEL_DTYPES and all(map(Tensor.is_contiguous, tables)):
        from torchweld._engine.row_kernels import run

        run(gradient, update)
    else:
        _run_reference(gradient, update)
    torch.autograd.graph.increment_version(update.target)
