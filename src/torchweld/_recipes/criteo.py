"""Criteo's click logs as a source of batches."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from torchweld._recipes.clicks import Clicks, digest, joined, prefetched, rebatched
from torchweld._recipes.criteo_folder import choose
from torchweld._recipes.criteo_rows import CATEGORIES, COUNTS, Reader, estimate_rows
from torchweld._recipes.recipe import InputError


def _fraction_notes(reader: Reader) -> list[str]:
    if reader.fraction is None:
        return []
    return [
        f"Some counts, such as {reader.fraction:g}, are not whole. They are taken as raw, with a decimal point. "
        "If they are already transformed, train with --counts transformed."
    ]


class CriteoRows:
    """All the rows of a file or a folder, to evaluate or to predict. Their start is checked at once."""

    cardinalities, numbers = (None,) * CATEGORIES, COUNTS

    def __init__(self, path: Path, counts_are_raw: bool, needs_labels: bool) -> None:
        splits = ("valid", "test", None) if needs_labels else ("test", None)
        self._files, self.notes = choose(path, splits)
        self._reader = Reader(counts_are_raw, needs_labels)
        if next(self.parts(), None) is None:
            raise InputError(f"{path} has no rows")
        self.notes += _fraction_notes(self._reader)

    def parts(self) -> Iterator[Clicks]:
        return self._reader.read(self._files)


class CriteoClicks:
    """A file, or a folder of them in order. With `holds_out`, every tenth of the first rows is kept from training."""

    cardinalities, numbers = (None,) * CATEGORIES, COUNTS

    def __init__(self, path: Path, sample_rows: int, counts_are_raw: bool, holds_out: bool) -> None:
        self._files, self.notes = choose(path)
        self._reader, self._sampled_until, self._holds_out = Reader(counts_are_raw), 10 * sample_rows, holds_out
        self.description = f"Criteo clicks from {path}"
        start = list(itertools.takewhile(lambda item: item[0] < self._sampled_until, self._numbered()))
        rows = sum(len(part.labels) for _, part in start)
        if rows < 10:
            raise InputError(f"{path} has fewer than 10 rows, which training needs")
        self._sample = joined(part.take(self._is_sampled(first, part)) for first, part in start)
        self.digest = digest(self._sample)
        # So short that it is not worth parsing again.
        self._whole = joined(itertools.starmap(self._for_training, start)) if rows < self._sampled_until else None
        self.rows = len(self._whole.labels) if self._whole else sum(map(estimate_rows, self._files))
        self.notes += _fraction_notes(self._reader)

    def _numbered(self) -> Iterator[tuple[int, Clicks]]:
        first = 0
        for part in self._reader.read(self._files):
            yield first, part
            first += len(part.labels)

    def _is_sampled(self, first: int, part: Clicks) -> torch.Tensor:
        row = torch.arange(first, first + len(part.labels))
        return (row % 10 == 9) & (row < self._sampled_until)

    def _for_training(self, first: int, part: Clicks) -> Clicks:
        return part.take(~self._is_sampled(first, part)) if self._holds_out and first < self._sampled_until else part

    def parts(self) -> Iterator[Clicks]:
        return iter([self._sample])

    def batches(self, size: int, skipped: int, device: torch.device) -> Iterator[Clicks]:
        if self._whole:
            whole, rows = self._whole.to(device), torch.arange(size, device=device)
            return (whole.take((rows + step * size) % self.rows) for step in itertools.count(skipped))
        parts = (self._for_training(*item) for _ in itertools.count() for item in self._numbered())
        return prefetched(itertools.islice(rebatched(parts, size), skipped, None), device)
