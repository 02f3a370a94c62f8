"""What a rule is, and what the engine hands to the two backends that run one.

A rule is a function `rule(p, g, state, t, h, on)` in plain torch. The reference calls it as it is, and the kernel
compiles the same source, so it may use only operators, the functions in `kernel_math` and others like itself.

- `p`, `g` and the tuple `state` are elements of the target, the gradient and the state, in fp32.
- `t` is a tuple of this tensor's scalars, `h` names its group's numbers, and `on` holds the `Flags`.
- An update returns `(p, state)`. A measurement returns `(terms, state)`, and each term is summed over the tensor.
  An empty `state` leaves the state unwritten.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Rule = Callable[[Any, Any, Any, Any, Any, Any], tuple[Any, Any]]
PRECISIONS = (None, "master", "remainder", "stochastic")


class Flags:
    """Options that are compiled into a kernel. The defaults are those that the engine itself reads."""

    precision: str | None = None
    stochastic_state = False
    masked = False
    rowwise = False
    maximize = False
    zero_nonfinite = False
    saturate: float | None = None

    def __init__(self, **values: Any) -> None:
        self.__dict__.update(values)
        self._key = tuple(values.items())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"no flag is named {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Flags) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return "_".join(f"{name}_{value}" for name, value in self._key) or "none"


NO_FLAGS = Flags()


class Record:
    """Makes `h` from its values. Triton takes it as a constant, and tells constants apart by their `repr`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.count, self._names = len(names), names
        self._type = collections.namedtuple("Numbers", names)  # type: ignore[misc]

    def __call__(self, *values: Any) -> Any:
        return self._type(*values)

    def __repr__(self) -> str:
        return "_".join(("numbers", *self._names))


record_type = functools.cache(Record)


class Spread(NamedTuple):
    """A smaller tensor that is broadcast over the target: element `i` reads `i // span * period + i % period`."""

    column: Any
    spans: tuple[int, ...]
    periods: tuple[int, ...] = ()  # By default all 1.


class Sweep(NamedTuple):
    """One pass over lists of tensors. A column is such a list, in the form that the backend's `column` gives it."""

    rule: Rule
    flags: Flags
    target: Any
    low_bits: Any  # The master or the remainder; None unless `flags.precision` has one.
    grad: Any
    mask: Any  # Where it is False, the target and the gradient count as zero. None unless `flags.masked`.
    state: tuple[Any, ...]
    spread: tuple[Spread, ...]  # Read-only, and appended to `state`.
    scalars: tuple[Any, ...]  # Columns of one-element tensors. The first is the step count, if rounding is stochastic.
    sums: Tensor | None  # `[tensors, count]`, appended to `scalars` to make `t`.
    places: Any  # Each tensor's row in `numbers`, and its identity for stochastic rounding.
    numbers: Tensor | None
    names: tuple[str, ...]
    unscale: Tensor | None
    clip: Tensor | None
    skip: Tensor | None
    terms: int  # 0 for an update.
    largest: bool  # Take the maximum of the terms, which must not be negative, instead of their sum.
    scales: tuple[Any, ...] = ()  # If the state is 8-bit, a column of scales for each of its columns.


def preprocess_gradient(g: Any, unscale: Any, clip: Any, on: Any) -> Any:
    """What happens to a gradient before any rule sees it."""
    g = g * unscale
    if on.zero_nonfinite:
        g = torch.where(torch.abs(g) < float("inf"), g, 0.0)
    if on.saturate is not None:
        g = torch.clamp(g, -on.saturate, on.saturate)
    if on.maximize:
        g = -g
    return g * clip


def take_gradient(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return g, ()


def square_gradient(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (g * g,), ()


def absolute_gradient(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return (torch.abs(g),), ()
