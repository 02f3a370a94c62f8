"""Picks the reader for a user's click logs. The readers need packages that are optional."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from torchweld._recipes.clicks import ClickRows, ClickSource
from torchweld._recipes.recipe import InputError


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"reading --data needs {error.name}. Run: pip install pyarrow pyyaml") from None


def _spec_of(path: Path) -> Path | None:
    spec = path if path.suffix in (".yaml", ".yml") else path / "feature_spec.yaml"
    return spec if spec.is_file() else None


def open_source(path: Path, sample_rows: int, counts_are_raw: bool, holds_out: bool) -> ClickSource:
    with _importing():
        from torchweld._recipes.criteo import CriteoClicks
        from torchweld._recipes.split_binary import SplitBinaryClicks
    if spec := _spec_of(path):
        return SplitBinaryClicks(spec, sample_rows)
    return CriteoClicks(path, sample_rows, counts_are_raw, holds_out)


def open_rows(path: Path, counts_are_raw: bool, needs_labels: bool) -> ClickRows:
    with _importing():
        from torchweld._recipes.criteo import CriteoRows
        from torchweld._recipes.split_binary import SplitBinaryRows
    return SplitBinaryRows(spec) if (spec := _spec_of(path)) else CriteoRows(path, counts_are_raw, needs_labels)
