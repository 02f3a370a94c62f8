"""Criteo's click logs as text or Parquet, streamed with pyarrow. A row is a label, 13 counts and 26 categories."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
import torch

from torchweld._recipes.clicks import Clicks, joined, prefetched, rebatched
from torchweld._recipes.recipe import InputError

_COLUMNS = ["label", *(f"i{index}" for index in range(1, 14)), *(f"c{index}" for index in range(1, 27))]
_TYPES = [pa.float32()] * 14 + [pa.string()] * 26
_LONGEST_CATEGORY = 256
_DATA_FILE = re.compile(r"day_\d+(\.gz)?|[^._].*\.(parquet|(csv|tsv)(\.gz)?)", re.IGNORECASE)


def _chosen(names: Sequence[str]) -> list[int]:
    """The 40 columns: by Criteo's usual names, or else in order."""
    plain = [name.strip().lower() for name in names]
    if set(_COLUMNS) <= set(plain):
        return [plain.index(name) for name in _COLUMNS]
    if len(names) != len(_COLUMNS):
        raise ValueError(f"row 1 has {len(names)} columns; it needs 40, or those named label, I1 to I13 and C1 to C26")
    return list(range(len(_COLUMNS)))


def _text_batches(path: Path) -> Iterator[tuple[int, Any]]:
    with pa.input_stream(path) as stream:
        first_line = next(filter(None, stream.read(2**16).decode("utf-8-sig", "replace").splitlines()), "")
    if not first_line.strip():
        return
    delimiter = max("\t,;", key=first_line.count)
    fields = [field.strip('"') for field in first_line.split(delimiter)]
    numbered = fields == list(map(str, range(len(fields))))  # As pandas names columns.
    header = numbered or not re.fullmatch(r"[-\d.]*", fields[0]) or "label" in first_line.lower()
    names = [f"f{index}" for index in _chosen(fields)]
    with pyarrow.csv.open_csv(
        path,
        # With threads, pyarrow's errors name no row.
        pyarrow.csv.ReadOptions(use_threads=False, autogenerate_column_names=True, skip_rows_after_names=int(header)),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(column_types=dict(zip(names, _TYPES, strict=True)), include_columns=names),
    ) as reader:
        yield from ((int(header), batch.columns) for batch in reader)


def _parquet_batches(path: Path) -> Iterator[tuple[int, Any]]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        names = [stored[index] for index in _chosen(stored)]
        for batch in file.iter_batches(2**14, columns=names):
            numbers = [batch[name].cast(pa.float32(), safe=False) for name in names[:14]]
            yield 0, [*numbers, *(batch[name].cast(pa.string()) for name in names[14:])]


def _hashed(categories: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bytes mixed into 63 bits, eight at a time, and its length. An empty value is 0."""
    categories = pyarrow.compute.ascii_trim_whitespace(categories.fill_null(""))
    _, ends, data = categories.buffers()
    offsets = np.frombuffer(ends, np.int32)[categories.offset :][: len(categories) + 1]
    padded = data.to_pybytes() + bytes(_LONGEST_CATEGORY + 8)
    words, lengths = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,)), np.diff(offsets)
    hashes = np.zeros(len(categories), np.uint64)
    for start in range(0, min(lengths.max(initial=0), _LONGEST_CATEGORY), 8):
        beyond = (8 * (8 - np.clip(lengths - start, 1, 8))).astype(np.uint64)
        mixed = hashes ^ (words[offsets[:-1] + start] << beyond)
        for _ in range(2):
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        hashes = np.where(lengths > start, mixed ^ (mixed >> np.uint64(29)), hashes)
    return (hashes >> np.uint64(1)).astype(np.int64), lengths


def _clicks(columns: Sequence[Any], first_row: int) -> Clicks:
    values = np.stack([column.to_numpy(zero_copy_only=False) for column in columns[:14]], 1)
    ids, lengths = (np.stack(parts, 1) for parts in zip(*map(_hashed, columns[14:]), strict=True))
    labels, counts = values[:, 0], values[:, 1:]
    filled = ~np.isnan(values).all(1) | lengths.any(1)
    faults = {
        "the label must be 0 or 1": filled & (labels != 0) & (labels != 1),
        "counts must be whole numbers": (np.isinf(counts) | (np.floor(counts) < counts)).any(1),
        f"a category is longer than the limit of {_LONGEST_CATEGORY} bytes": lengths.max(1) > _LONGEST_CATEGORY,
    }
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"row {first_row + rows.argmax()}: {fault}")
    numbers = np.log(np.fmax(counts + 3, 1))
    return Clicks(*(torch.from_numpy(column[filled]) for column in (numbers, ids, labels)))


def read(path: Path) -> Iterator[Clicks]:
    rows = 0
    try:
        for header, columns in (_parquet_batches if path.suffix.lower() == ".parquet" else _text_batches)(path):
            yield _clicks(columns, 1 + header + rows)
            rows += len(columns[0])
    except (ValueError, OSError, pa.ArrowException) as error:
        reason = re.sub(r"Row #(\d+)", r"row \1", str(error).splitlines()[0])
        raise InputError(f"cannot read {path}: {ascii(reason)[1:-1]:.200}") from None


def _data_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if _DATA_FILE.fullmatch(file.name) and file.is_file()]
    if not files:
        raise InputError(f"{path} holds no day_N, .tsv, .csv, .parquet or feature_spec.yaml file")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name))


class CriteoClicks:
    """A file, or a folder of them in order. Every tenth of the first rows is held out, until there are enough."""

    cardinalities = (None,) * 26

    def __init__(self, path: Path, held_out: int) -> None:
        self.files, self._held_out_rows = _data_files(path), held_out
        self.description = f"Criteo clicks from {path}"
        start = itertools.takewhile(lambda item: item[0] < 10 * held_out, self._numbered())
        parts = [part.take(self._is_held_out(first, part)) for first, part in start]
        if not sum(len(part.labels) for part in parts):
            raise InputError(f"{path} has fewer than 10 rows, which training needs")
        self.held_out = joined(parts)

    def _numbered(self) -> Iterator[tuple[int, Clicks]]:
        first = 0
        for part in itertools.chain.from_iterable(map(read, self.files)):
            yield first, part
            first += len(part.labels)

    def _is_held_out(self, first: int, part: Clicks) -> torch.Tensor:
        row = torch.arange(first, first + len(part.labels))
        return (row % 10 == 9) & (row < 10 * self._held_out_rows)

    def _one_pass(self) -> Iterator[Clicks]:
        return (part.take(~self._is_held_out(first, part)) for first, part in self._numbered())

    def batches(self, size: int, skipped: int, device: torch.device) -> Iterator[Clicks]:
        parts: Iterator[Clicks] = itertools.chain.from_iterable(self._one_pass() for _ in itertools.count())
        if len(self.held_out.labels) < self._held_out_rows:  # So short that it is not worth reading again.
            parts = itertools.cycle(self._one_pass())
        return prefetched(itertools.islice(rebatched(parts, size), skipped, None), device)
