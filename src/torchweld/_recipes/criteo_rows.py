"""Parses Criteo's click logs, as text or Parquet, on all cores. A row is a label, 13 counts and 26 categories."""

import codecs
import collections
import contextlib
import csv
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet
import torch

from torchweld._recipes.clicks import Clicks
from torchweld._recipes.recipe import InputError

COUNTS, CATEGORIES = 13, 26
_COLUMNS = ["label", *(f"i{n + 1}" for n in range(COUNTS)), *(f"c{n + 1}" for n in range(CATEGORIES))]
_LONGEST_CATEGORY = 256
_CHUNK_BYTES, _CHUNK_ROWS = 2**22, 2**14
_NO_NUMBER = [" ", *pyarrow.csv.ConvertOptions().null_values]
_FIRST_LINE = re.compile(rb"[^\r\n]*?[^\s,;|\"][^\r\n]*")


class _Chunk(NamedTuple):
    """Some rows of a file, for any thread to parse."""

    path: Path
    header_rows: int
    columns: Callable[[], Sequence[Any]]  # In the order of `_COLUMNS`, perhaps without the label.


@contextlib.contextmanager
def _naming(path: Path, rows_before: int = 0) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (ValueError, OSError, csv.Error, pa.ArrowException) as error:
        reason = re.sub(r"Row #(\d+)", lambda row: f"row {rows_before + int(row[1])}", str(error).splitlines()[0])
        raise InputError(f"cannot read {path}: {ascii(reason)[1:-1]:.200}") from None


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _chosen(names: Sequence[str], needs_labels: bool) -> list[int]:
    """The places of the columns: by Criteo's usual names, or else in order."""
    plain = [name.strip().lower() for name in names]
    if set(_COLUMNS[1:]) <= set(plain):
        others = [index for index, name in enumerate(plain) if name not in _COLUMNS[1:]]
        # Beside the named columns, a lone other one is the label under a name such as "click".
        label = [plain.index("label")] if "label" in plain else others if len(others) == 1 else []
        if needs_labels and not label:
            raise ValueError("it has no column named label")
        return label * needs_labels + [plain.index(name) for name in _COLUMNS[1:]]
    if len(names) == len(_COLUMNS) - 1 and needs_labels:
        raise ValueError(f"row 1 has {len(names)} columns, so it has no label; only `torchweld predict` needs none")
    if len(names) not in (len(_COLUMNS), len(_COLUMNS) - 1):
        raise ValueError(f"row 1 has {len(names)} columns; it needs 40, or those named label, I1 to I13 and C1 to C26")
    return list(range(len(names)))[-(len(_COLUMNS) - 1 + needs_labels) :]


def _number(text: str) -> float:
    """NaN for nothing, and infinity for what is no number."""
    text = text.strip().lower()
    try:
        return float({"": "nan", "false": "0", "true": "1"}.get(text, text))
    except ValueError:
        return float("inf")


def _is_header(fields: Sequence[str], chosen: Sequence[int]) -> bool:
    """Only if its label and counts are all words, so a first row with one odd value is reported, not dropped."""
    numbered = list(fields) == list(map(str, range(len(fields))))  # As pandas names columns.
    words = [fields[index].strip() for index in chosen[:-CATEGORIES]]
    return numbered or (len(set(words)) == len(words) and all(np.isinf(list(map(_number, words)))))


def _whole_lines(path: Path) -> Iterator[Any]:
    with pa.input_stream(path) as stream:
        rest = b""
        while data := stream.read(_CHUNK_BYTES):
            if not (end := (data.rfind(b"\n") + 1) or (data.rfind(b"\r") + 1)):
                if len(rest := rest + data) > _CHUNK_BYTES:
                    raise ValueError(f"a line is longer than the limit of {_CHUNK_BYTES >> 20} MiB")
                continue
            lines = pa.BufferOutputStream()
            lines.write(rest)
            lines.write(memoryview(data)[:end])
            yield lines.getvalue()
            rest = data[end:]
        yield pa.py_buffer(rest + b"\n")


def _parse_text(lines: Any, width: int, delimiter: str, chosen: Sequence[int]) -> Sequence[Any]:
    names = [f"f{index}" for index in chosen]
    types = dict.fromkeys(names, pa.string()) | dict.fromkeys(names[-CATEGORIES - COUNTS : -CATEGORIES], pa.float32())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(lines),
        # With threads of its own, pyarrow's errors name no row.
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(lines) + 1, column_names=[f"f{index}" for index in range(width)]
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, invalid_row_handler=lambda row: "error" if row.text.strip() else "skip"
        ),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=_NO_NUMBER, include_columns=names),
    )
    return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _text_chunks(path: Path, needs_labels: bool) -> Iterator[_Chunk]:
    pieces = _whole_lines(path)
    start = next(pieces).to_pybytes().removeprefix(codecs.BOM_UTF8)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is UTF-16 text; save it as UTF-8")
    if not (first_line := _FIRST_LINE.search(start)):
        return
    line = first_line[0].decode(errors="replace")
    delimiter = max("\t,;|", key=line.count)
    fields = next(csv.reader([line], delimiter=delimiter))
    names = fields[: len(_COLUMNS)] if fields[len(_COLUMNS) :] == [""] else fields  # A separator ends each row.
    chosen = _chosen(names, needs_labels)
    header = _is_header(names, chosen)
    start = start[first_line.end() if header else first_line.start() :]
    for lines in itertools.chain([pa.py_buffer(start)], pieces):
        yield _Chunk(path, int(header), functools.partial(_parse_text, lines, len(fields), delimiter, chosen))


def _cast(columns: Sequence[Any]) -> Sequence[Any]:
    kinds = [pa.string(), *[pa.float32()] * COUNTS, *[pa.string()] * CATEGORIES][-len(columns) :]
    return [column.cast(kind, safe=False) for column, kind in zip(columns, kinds, strict=True)]


def _parquet_chunks(path: Path, needs_labels: bool) -> Iterator[_Chunk]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        names = [stored[index] for index in _chosen(stored, needs_labels)]
        for batch in file.iter_batches(_CHUNK_ROWS, columns=names):
            yield _Chunk(path, 0, functools.partial(_cast, [batch[name] for name in names]))


def _mixed(hashes: np.ndarray) -> np.ndarray:
    for _ in range(2):
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> np.uint64(29)
    return hashes


def _hashed(categories: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each value's bytes mixed into 63 bits, eight at a time, and its length. An empty value is 0."""
    categories = pyarrow.compute.ascii_trim_whitespace(categories.fill_null(""))
    _, ends, data = categories.buffers()
    offsets = np.frombuffer(ends, np.int32)[categories.offset :][: len(categories) + 1]
    padded = np.concatenate([np.frombuffer(data, np.uint8), np.zeros(8, np.uint8)])
    words, lengths = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,)), np.diff(offsets)

    def word(starts: np.ndarray, left: np.ndarray) -> np.ndarray:
        """The bytes past a value's end are shifted out. NumPy gives 0 for a shift by all 64 bits."""
        return words[starts] << (64 - 8 * np.minimum(left, 8)).astype(np.uint8)

    hashes, longer = _mixed(word(offsets[:-1], lengths)), np.flatnonzero(lengths > 8)
    for start in range(8, min(lengths.max(initial=0), _LONGEST_CATEGORY), 8):
        longer = longer[lengths[longer] > start]
        hashes[longer] = _mixed(hashes[longer] ^ word(offsets[longer] + start, lengths[longer] - start))
    hashes >>= np.uint64(1)
    return hashes.view(np.int64), lengths


def _labels(column: Any) -> np.ndarray:
    spellings = column.fill_null("").dictionary_encode()
    return np.array(list(map(_number, spellings.dictionary.to_pylist())), np.float32)[spellings.indices.to_numpy()]


class Reader:
    """Reads files in order, while threads parse the chunks that come next.

    Attributes:
        fraction: A count that it has taken as raw and that was not whole, if there was one.
    """

    def __init__(self, counts_are_raw: bool = True, needs_labels: bool = True) -> None:
        self._counts_are_raw, self._needs_labels = counts_are_raw, needs_labels
        self.fraction: float | None = None

    def _chunks(self, files: Sequence[Path]) -> Iterator[_Chunk]:
        for path in files:
            with _naming(path):
                yield from (_parquet_chunks if _is_parquet(path) else _text_chunks)(path, self._needs_labels)

    def _parse(self, chunk: _Chunk) -> tuple[Clicks, int]:
        """The rows that are not blank, and the count of all."""
        columns = chunk.columns()
        counts = np.stack([each.to_numpy(zero_copy_only=False) for each in columns[-CATEGORIES - COUNTS : -CATEGORIES]])
        rows = counts.shape[1]
        ids, lengths = (each.reshape(CATEGORIES, rows) for each in _hashed(pa.concat_arrays(columns[-CATEGORIES:])))
        labels = _labels(columns[0]) if self._needs_labels else np.full(rows, np.nan, np.float32)
        filled = ~(np.isnan(labels) & np.isnan(counts).all(0)) | lengths.any(0)
        faults = {
            "the label must be 0 or 1": filled & (labels != 0) & (labels != 1) & self._needs_labels,
            "counts must be finite": np.isinf(counts).any(0),
            f"a category is longer than the limit of {_LONGEST_CATEGORY} bytes": lengths.max(0) > _LONGEST_CATEGORY,
        }
        for fault, at in faults.items():
            if at.any():
                raise ValueError(f"Row #{at.argmax() + 1}: {fault}")
        if self._counts_are_raw and (fractional := np.floor(counts) < counts).any():
            self.fraction = float(counts[fractional][0])
        numbers = np.log(np.fmax(counts + 3, 1)) if self._counts_are_raw else np.nan_to_num(counts)
        kept = slice(None) if filled.all() else filled
        return Clicks(*(torch.from_numpy(np.ascontiguousarray(each.T[kept])) for each in (numbers, ids, labels))), rows

    def read(self, files: Sequence[Path]) -> Iterator[Clicks]:
        threads = max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        pool, rows_read = ThreadPoolExecutor(threads), collections.Counter[Path]()
        started = ((chunk, pool.submit(self._parse, chunk)) for chunk in self._chunks(files))
        try:
            ahead: collections.deque[tuple[_Chunk, Future]] = collections.deque(itertools.islice(started, 2 * threads))
            while ahead:
                chunk, parsing = ahead.popleft()
                with _naming(chunk.path, chunk.header_rows + rows_read[chunk.path]):
                    clicks, rows = parsing.result()
                rows_read[chunk.path] += rows
                ahead.extend(itertools.islice(started, 1))
                if len(clicks.labels):
                    yield clicks
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def estimate_rows(path: Path) -> int:
    """Exact for Parquet. For text, it takes the lines to be as long as the first ones."""
    with _naming(path):
        if _is_parquet(path):
            return pyarrow.parquet.read_metadata(path).num_rows
        codec = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}.get(path.suffix)
        with pa.OSFile(str(path)) as stored, pa.input_stream(stored, codec) as stream:
            lines = len(stream.read(_CHUNK_BYTES).splitlines())
            return lines * stored.size() // max(stored.tell(), 1)
