"""Chooses the files to read in a folder of click logs."""

import re
from pathlib import Path
from typing import NamedTuple

from torchweld._recipes.recipe import InputError

_NAME = re.compile(r"([^._].*?)(\.(?:parquet|csv|tsv|txt))?(\.(?:gz|bz2|zst))?", re.IGNORECASE)
_SPLITS = {
    "train": {"train", "training"},
    "valid": {"val", "valid", "validation", "dev", "eval", "holdout", "heldout"},
    "test": {"test", "testing"},
}
_MOST_NAMES = 6


class Choice(NamedTuple):
    files: list[Path]
    notes: list[str]  # For the user: what is read, and what is not.


class _Candidate(NamedTuple):
    stem: Path  # The same for the copies of a file in other formats.
    split: str | None
    path: Path


def _split_of(name: str) -> str | None:
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    return next((split for split, names in _SPLITS.items() if words & names), None)


def _candidates(folder: Path, split: str | None = None) -> list[_Candidate]:
    found = []
    for path in folder.iterdir():
        if not (match := _NAME.fullmatch(path.name)):
            continue
        stem, format, own = match[1], (match[2] or "").lower(), split or _split_of(match[1])
        if path.is_dir():
            found += _candidates(path, own) if own and not split else []
        elif format not in ("", ".txt") or re.fullmatch(r"day_\d+", stem.lower()) or (format and _split_of(stem)):
            found.append(_Candidate(path.with_name(stem), own, path))
    return found


def _order(candidate: _Candidate) -> tuple[str, int, str]:
    """day_2 comes before day_10. Of a file's copies, the one with the shortest name is the plainest."""
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(candidate.stem))
    return padded, len(candidate.path.name), candidate.path.name


def _listed(files: list[Path], folder: Path) -> str:
    names = [str(file.relative_to(folder)) for file in files]
    if len(names) > _MOST_NAMES:
        return f"{len(names)} files, {', '.join(names[: _MOST_NAMES - 2])} and so on up to {names[-1]}"
    return ", ".join(names)


def choose(path: Path, splits: tuple[str | None, ...] = ("train", None)) -> Choice:
    """Of a folder, the files of the first of `splits` that it has. None stands for files not named after a split."""
    if not path.exists():
        raise InputError(f"cannot read {path}: there is no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise InputError(f"cannot read {path}: it must be a file that can be read more than once, not a pipe")
        return Choice([path], [])
    try:
        candidates = sorted(_candidates(path), key=_order)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not candidates:
        raise InputError(f"{path} holds no day_N, train.txt, .tsv, .csv, .parquet or feature_spec.yaml file")
    present = {candidate.split for candidate in candidates}
    if not (wanted := [split for split in splits if split in present]) and len(present) > 1:
        raise InputError(f"{path} holds {_listed([each.path for each in candidates], path)}; name the file to read")
    chosen: dict[Path, Path] = {}
    copies, others = list[Path](), list[Path]()
    for stem, split, file in candidates:
        if wanted and split != wanted[0]:
            others.append(file)
        elif chosen.setdefault(stem, file) != file:
            copies.append(file)
    notes = [f"Reading from {path}: {_listed(list(chosen.values()), path)}."]
    for files, reason in ((copies, "as copies of those"), (others, "as another split")):
        notes += [f"Left out {reason}: {_listed(files, path)}."] if files else []
    return Choice(list(chosen.values()), notes)
