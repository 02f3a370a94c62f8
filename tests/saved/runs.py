"""Checkpoints of the recipes and of sharded optimizers, and how a run goes on from them."""

import contextlib
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from typer.testing import CliRunner

from torchweld._cli.main import app

RECIPES = {
    "bert": ["bert", "--data", "text.txt"],
    "sparse-transformer": ["sparse-lm", "--data", "text.txt"],
    "sparse-lstm": ["sparse-lm", "--data", "text.txt", "--model", "lstm"],
    "dlrm": ["dlrm", "--table-rows", "8", "--baseline"],
    "dlrm-criteo": ["dlrm", "--table-rows", "8", "--data", "clicks.tsv"],
}


def train(recipe, folder, steps):
    """Trains on the CPU up to that step, with the folder's checkpoint, and returns every step's loss."""
    (folder / "text.txt").write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(200)))
    rows = ([n % 3 % 2, *(n * k % 11 for k in range(13)), *(f"{n * k % 17:x}" for k in range(26))] for n in range(700))
    (folder / "clicks.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    flags = ["--size", "tiny", "--steps", str(steps), "--checkpoint", "run", "--metrics", "losses.jsonl"]
    with contextlib.chdir(folder), mock.patch.object(torch.cuda, "is_available", lambda: False):
        result = CliRunner().invoke(app, ["train", *RECIPES[recipe], *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return torch.tensor([json.loads(line)["loss"] for line in (folder / "losses.jsonl").read_text().splitlines()])


@contextlib.contextmanager
def process_group(rank=0, ranks=1, folder=None):
    with tempfile.TemporaryDirectory() as own:
        dist.init_process_group(
            "gloo", store=dist.FileStore(str(Path(folder or own, "store"))), rank=rank, world_size=ranks
        )
        try:
            yield
        finally:
            dist.destroy_process_group()
