"""Lets a captured step see what the engine uses, since tensors that reach a kernel as addresses pass no dispatcher."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor


class Observer(Protocol):
    note_tensors: Callable[[Iterable[Tensor]], None]

    def note_numbers(self, optimizer: Any, numbers: Any, changed: bool) -> None:
        """The optimizer has filled its table of hyperparameters from `numbers(group)`."""


# Not per thread, because updates in backward run on autograd's threads.
ACTIVE: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    ACTIVE.append(observer)
    try:
        yield
    finally:
        ACTIVE.remove(observer)


def note_tensors(tensors: Iterable[Tensor]) -> None:
    for observer in ACTIVE:
        observer.note_tensors(tensors)
