"""What the commands that run a recipe check, and how they report a failure."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from torchweld._cli.output import fail
from torchweld._recipes.recipe import InputError, is_out_of_host_memory


@contextlib.contextmanager
def one_line_errors(memory_cure: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        fail(error)
    except (OSError, MemoryError, RuntimeError) as error:
        if is_out_of_host_memory(error):
            fail(f"the machine is out of memory; {memory_cure}")
        if isinstance(error, torch.OutOfMemoryError):
            fail(f"the model does not fit in the GPU's free memory; {memory_cure}")
        if not isinstance(error, OSError):
            raise
        fail(f"cannot write {error.filename or 'the output'}: {error.strerror}")


def check_output(option: str, file: Path, *inputs: Path | None) -> None:
    """Anything in a folder of data may be part of it, except an earlier run's metrics."""
    for data in filter(None, inputs):
        folder = data.parent if data.suffix in (".yaml", ".yml") else data
        inside = file.exists() and file.suffix != ".jsonl" and file.resolve().is_relative_to(folder.resolve())
        if inside or file.resolve() == data.resolve() or (file.exists() and data.exists() and file.samefile(data)):
            raise InputError(f"{option} would overwrite the data in {file}")
