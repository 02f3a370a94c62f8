"""Writes what the model in a recipe's checkpoint predicts for a user's file."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchweld._core.files import read_text, replacing
from torchweld._recipes import bert, checkpoint, click_sources, dlrm, sparse_lm
from torchweld._recipes.clicks import rebatched
from torchweld._recipes.recipe import InputError, Learner
from torchweld._recipes.text import MOST_MIB

Say = Callable[[str], None]


def _loaded(learner: Learner, weights: dict[str, Any], problem: str) -> Any:
    try:
        learner.model.load_state_dict(weights)
    except RuntimeError:
        raise InputError(problem) from None
    learner.model.eval()
    return learner


def _click_lines(settings: dict[str, Any], weights: Any, data: Path, device: torch.device, say: Say) -> Iterator[str]:
    if settings["--data"] is None:
        raise InputError("the checkpoint was trained on synthetic clicks, which say nothing about a file")
    size = dlrm.SIZES[settings["--size"]]._replace(table_rows=settings["--table-rows"])
    rows = click_sources.open_rows(data, counts_are_raw=settings.get("--counts") is None, needs_labels=False)
    for note in rows.notes:
        say(note)
    learner = dlrm.DlrmLearner(size, rows.numbers, dlrm.table_sizes(size, rows), True, device)
    learner = _loaded(learner, weights, f"{data} has other features than the checkpoint was trained on")
    for batch in rebatched(rows.parts(), size.batch):
        yield from map("{:.7g}".format, learner.predict(batch.to(device)).tolist())


def _text_lines(settings: dict[str, Any], weights: Any, data: Path, device: torch.device) -> Iterator[str]:
    lines = read_text(data, MOST_MIB, InputError).rstrip("\n").split("\n")
    if not any(map(str.strip, lines)):
        raise InputError(f"{data} is empty")
    learner: Any
    if settings["recipe"] == "bert":
        if not any(bert.MASK_MARK in line for line in lines):
            raise InputError(f"{data} has no {bert.MASK_MARK}; write one in the place of each byte to predict")
        learner = bert.BertLearner(bert.SIZES[settings["--size"]], True, device)
    else:
        kind = settings["--model"]
        learner = sparse_lm.SparseLmLearner(kind, sparse_lm.SIZES[kind][settings["--size"]], True, device)
    learner = _loaded(learner, weights, "the checkpoint's weights do not fit its model")
    for line, prediction in zip(lines, learner.predict(lines), strict=True):
        yield json.dumps({"input": line, "prediction": prediction}, ensure_ascii=False)


def write(saved: Path, data: Path, output: Path, device: torch.device, say: Say) -> int:
    """Returns how many predictions it wrote. Nothing is written unless all are."""
    contents = checkpoint.read(saved)
    settings, weights, count = contents["settings"], contents["tracks"]["torchweld"]["model"], 0
    with replacing(output) as file:
        if settings["recipe"] == "dlrm":
            file.write(b"probability\n")
            lines = _click_lines(settings, weights, data, device, say)
        else:
            lines = _text_lines(settings, weights, data, device)
        for line in lines:
            file.write(f"{line}\n".encode())
            count += 1
    return count
