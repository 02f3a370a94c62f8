"""What the row engine hands to the two backends that update rows of a table."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._engine.rule import Flags, Rule


class RowGradient(NamedTuple):
    """Entry `i` adds `values[sources[i]] * scales[i]` to row `rows[i]`, or nothing if that is -1."""

    rows: Tensor
    values: Tensor
    sources: Tensor | None = None  # None stands for `i`.
    scales: Tensor | None = None
    winners: Tensor | None = None  # Of the shape of `values`: the one entry that each element goes to.
    # If given, `rows` is sorted but for gaps of -1, which may be long, and `rows[i]` belongs to entry `order[i]`.
    order: Tensor | None = None

    def unsorted(self) -> "RowGradient":
        if self.order is None:
            return self
        return self._replace(rows=torch.empty_like(self.rows).scatter_(0, self.order, self.rows), order=None)

    def entries(self) -> Tensor:
        """What each entry of an unsorted gradient adds, in plain torch."""
        values, counted = upcast(self.values), self.rows[:, None] >= 0
        sources = None if self.sources is None else self.sources.where(self.rows >= 0, 0)
        if sources is not None:
            if len(values) == 0:
                return values.new_zeros(len(self.rows), values.shape[1])
            values = values[sources]
        if self.winners is not None:
            winners = self.winners if sources is None else self.winners[sources]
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
