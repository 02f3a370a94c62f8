"""Writes the archive with the code of a release. The archives of earlier releases are never written again.

Use the oldest torch that is supported, so that every version can read the files:

    PYTHONPATH=RELEASE/src:tests TORCHWELD_BACKEND=torch python -m saved.write
"""

import multiprocessing
import tempfile
from pathlib import Path

import torch
from saved import archive, runs
from saved.archive import TORCHWELD
from saved.module_cases import CONVERTED, MODULES, OVER_RANKS, VALUES, public_objects
from saved.optimizer_cases import OPTIMIZERS, SHARDED
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


def write_sharded(cases, target, rank, folder):
    """Two ranks train, and their state is gathered."""
    with runs.process_group(rank, 2, folder):
        for name, case in cases.items():
            torch.manual_seed(1)
            archive.numbers(case, parts := case.build())
            states = {key: part.state_dict() for key, part in parts.items()}
            states = tree_map_only(DTensor, gathered, states)
            if rank == 0:
                archive.write(target, f"{name}/state.pt", states)
            after = archive.numbers(case, parts)
            if rank == 0:
                archive.write(target, f"{name}/after-state.pt", after)


def gathered(tensor):
    """No backend moves int16."""
    return tensor.float().full_tensor().to(tensor.dtype)


def on_two_ranks(cases, target):
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=write_sharded, args=(cases, target, rank, folder)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        assert not any(rank.exitcode for rank in ranks)


def periodic(tensor):
    """Repeating its first values lets a checkpoint of a recipe's real size compress to a few kilobytes."""
    if not tensor.is_floating_point() or tensor.numel() < 64:
        return tensor
    return tensor.flatten()[torch.arange(tensor.numel()) % 37].view_as(tensor)


def write_recipe(name):
    with tempfile.TemporaryDirectory() as folder:
        runs.train(name, Path(folder), 2)
        path = Path(folder, "run", "checkpoint.pt")
        torch.save(tree_map_only(torch.Tensor, periodic, torch.load(path)), path)
        archive.write_bytes(TORCHWELD, f"train-{name}/checkpoint.pt", path.read_bytes())
        archive.write(TORCHWELD, f"train-{name}/losses.pt", runs.train(name, Path(folder), 4))


if __name__ == "__main__":
    TORCHWELD.touch(exist_ok=False)
    on_two_ranks(SHARDED, TORCHWELD)
    for name, case in (MODULES | CONVERTED | VALUES | OPTIMIZERS).items():
        archive.write_case(TORCHWELD, name, case)
    with runs.process_group():
        for name, case in OVER_RANKS.items():
            archive.write_case(TORCHWELD, name, case)
    archive.write(TORCHWELD, "public-names/whole.pt", list(public_objects()))
    for name in runs.RECIPES:
        write_recipe(name)
