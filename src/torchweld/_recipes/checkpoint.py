"""A training checkpoint: one file, replaced atomically."""

import os
import pickle
from pathlib import Path
from typing import Any

import torch

from torchweld._recipes.recipe import InputError

FORMAT = 1


def save(folder: Path, contents: dict[str, Any]) -> None:
    draft = folder / "checkpoint.partial"
    with draft.open("wb") as file:
        torch.save({"format": FORMAT, **contents}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / "checkpoint.pt")


def load(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """The folder's checkpoint, if it has one. It must come from a run with the same `settings`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "checkpoint.pt"
    if not path.exists():
        return None
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, ValueError, pickle.UnpicklingError):
        raise InputError(f"{path} is damaged; move it away to start again") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(f"{path} is not a checkpoint that this version of torchweld wrote")
    for name, value in settings.items():
        if contents["settings"].get(name) != value:
            raise InputError(f"{path} comes from a run with another {name}; use the same, or another --checkpoint")
    return contents
