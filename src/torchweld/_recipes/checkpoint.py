"""A training checkpoint: one file, replaced atomically."""

import pickle
from pathlib import Path
from typing import Any

import torch

from torchweld._core.files import replacing
from torchweld._recipes.recipe import InputError, is_out_of_host_memory

FORMAT, NAME = 1, "checkpoint.pt"


def save(folder: Path, contents: dict[str, Any]) -> None:
    with replacing(folder / NAME) as file:
        torch.save({"format": FORMAT, **contents}, file)


def read(path: Path) -> dict[str, Any]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, ValueError, pickle.UnpicklingError) as error:
        if is_out_of_host_memory(error):
            raise
        raise InputError(f"{path} is damaged; move it away to start again") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT or {"settings", "tracks"} - contents.keys():
        raise InputError(f"{path} is not a checkpoint that this version of torchweld wrote")
    return contents


def load(folder: Path) -> dict[str, Any] | None:
    """The folder's checkpoint, if it has one."""
    return read(folder / NAME) if (folder / NAME).exists() else None


def check_settings(folder: Path, contents: dict[str, Any], settings: dict[str, Any]) -> None:
    path = folder / NAME
    for name, value in settings.items():
        if (saved := contents["settings"].get(name)) != value:
            shown = "" if name == "--data" else f" ({'the default' if saved is None else saved})"
            raise InputError(
                f"{path} comes from a run with another {name}{shown}; use the same, or another --checkpoint"
            )
