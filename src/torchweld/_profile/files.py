"""The CSV file and the Chrome trace."""

import calendar
import codecs
import contextlib
import csv
import gzip
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchweld._core.files import replacing
from torchweld._profile.report import Row

_MONTHS = "|".join([*calendar.month_name[1:], *calendar.month_abbr[1:]])
# What a spreadsheet takes for a formula, a number, a truth value or a date, such as a module named Dec1.
_NOT_TEXT = re.compile(
    rf"[\W\d]|(true|false|inf(inity)?|nan)\s*$|({_MONTHS}|sept)\W*\d[\W\d]*$",
    re.IGNORECASE,
)


def writable(name: str, given: str | os.PathLike[str] | None) -> Path | None:
    """Absolute, as the program may change its folder. Each rank but the first gets a file of its own."""
    if given is None:
        return None
    path = Path(given).expanduser().absolute()
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ValueError(f"cannot write the {name} to {given}: it must be a file in a folder that exists")
    if os.environ.get("RANK", "0") != "0":
        stem, dot, suffixes = path.name.partition(".")
        path = path.with_name(f"{stem}.rank{os.environ['RANK']}{dot}{suffixes}")
    try:
        existed = os.path.lexists(path)
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise ValueError(f"cannot write the {name} to {given}: {error.strerror}") from None
    return path


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if _NOT_TEXT.match(value) else value
    return round(value, 4) if isinstance(value, float) else value


def write_csv(rows: Iterable[Row], path: Path) -> None:
    with replacing(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(Row._fields)
        writer.writerows(map(_cell, row) for row in rows)


def write_trace(results: Any, path: Path) -> None:
    """By way of a copy, because torch only logs a failure to write."""
    with replacing(path) as file, tempfile.TemporaryDirectory() as folder:
        results.save(plain := os.path.join(folder, "trace.json"))
        packing = gzip.GzipFile(path.name, "wb", fileobj=file) if path.suffix == ".gz" else contextlib.nullcontext(file)
        with open(plain, "rb") as source, packing as target:
            shutil.copyfileobj(source, target)
