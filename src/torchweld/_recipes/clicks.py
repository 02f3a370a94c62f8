"""Click logs as batches: their record, made-up ones, and the way from a stream of rows to the GPU."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_BATCHES_AHEAD = 12


class Clicks(NamedTuple):
    numbers: Tensor  # [rows, features], fp32.
    ids: Tensor  # [rows, tables], int64. The model takes them modulo its tables' rows.
    labels: Tensor  # [rows], fp32.

    def take(self, rows: slice | Tensor) -> "Clicks":
        return Clicks(*(column[rows] for column in self))

    def to(self, device: torch.device) -> "Clicks":
        return Clicks(*(column.to(device) for column in self))


class ClickRows(Protocol):
    """Rows to evaluate or to predict."""

    numbers: int  # Of a row.
    notes: list[str]  # For the user.

    @property
    def cardinalities(self) -> Sequence[int | None]:
        """None where ids are hashes."""

    def parts(self) -> Iterator[Clicks]:
        """All of them once, in order."""


class ClickSource(ClickRows, Protocol):
    """Rows to train on. Its `parts` are those that it holds out."""

    description: str

    @property
    def rows(self) -> int | None:
        """In one pass of training, perhaps as an estimate. None if it has no end."""

    @property
    def digest(self) -> str | None:
        """Tells it from other data."""

    def batches(self, size: int, skipped: int, device: torch.device) -> Iterator[Clicks]:
        """Training batches without end, after the first `skipped`."""


def joined(parts: Iterable[Clicks]) -> Clicks:
    return Clicks(*map(torch.cat, zip(*parts, strict=True)))


def digest(clicks: Clicks) -> str:
    return hashlib.sha256(clicks.ids.numpy().tobytes() + clicks.labels.numpy().tobytes()).hexdigest()


def rebatched(parts: Iterable[Clicks], size: int) -> Iterator[Clicks]:
    """If the parts end, the last batch may be short."""
    waiting: list[Clicks] = []
    count = 0
    for part in parts:
        waiting.append(part)
        count += len(part.labels)
        if count >= size:
            rows, count = joined(waiting), count % size
            whole = len(rows.labels) - count
            yield from (rows.take(slice(start, start + size)) for start in range(0, whole, size))
            waiting = [rows.take(slice(whole, None))]
    if count:
        yield joined(waiting)


def prefetched(batches: Iterator[Clicks], device: torch.device) -> Iterator[Clicks]:
    """Another thread reads them and copies them to the GPU, on a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fetch() -> Clicks:
        batch = next(batches)
        if stream is None:
            return batch
        with torch.cuda.stream(stream):
            batch = Clicks(*(column.pin_memory().to(device, non_blocking=True) for column in batch))
        stream.synchronize()
        return batch

    reader = ThreadPoolExecutor(1)
    try:
        ahead = collections.deque(reader.submit(fetch) for _ in range(_BATCHES_AHEAD))
        while True:
            batch = ahead.popleft().result()
            ahead.append(reader.submit(fetch))
            for column in batch if stream is not None else ():
                column.record_stream(torch.cuda.current_stream(device))
            yield batch
    finally:
        reader.shutdown(wait=False, cancel_futures=True)


class SyntheticClicks:
    """Criteo's shape, with skewed ids. A click depends on two numbers, on some ids alone, and on one pair of ids."""

    description = "synthetic clicks with a planted signal (no --data was given)"
    numbers, rows, digest = 13, None, None

    def __init__(self, rows: int, held_out: int) -> None:
        self.cardinalities = [min(4**table * 4, rows) for table in range(26)]
        self._held_out, self.notes = held_out, list[str]()

    def parts(self) -> Iterator[Clicks]:
        yield self._make(self._held_out, 0, torch.device("cpu"))

    def _make(self, count: int, seed: int, device: torch.device) -> Clicks:
        uniform = torch.rand(count, 13 + 26 + 1, generator=torch.Generator(device).manual_seed(seed), device=device)
        numbers, sizes = -uniform[:, :13].neg().log1p(), torch.tensor(self.cardinalities, device=device)
        ids = (uniform[:, 13:39] ** 4 * sizes).long()
        effects = (ids[:, :6] * 2.4 + torch.arange(6, device=device)).sin()
        odds = effects.sum(1) + effects[:, 0] * effects[:, 1] + 0.7 * (numbers[:, 0] - numbers[:, 1]) - 1.5
        return Clicks(numbers, ids, (uniform[:, 39] < odds.sigmoid()).float())

    def batches(self, size: int, skipped: int, device: torch.device) -> Iterator[Clicks]:
        return (self._make(size, seed, device) for seed in itertools.count(skipped + 1))
