"""Reads the text files that users give the command, and writes files so that a failure loses nothing."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def read_text(path: Path, most_mib: int, error: type[Exception]) -> str:
    """Raises `error`, with one line that names the file and the cause."""
    try:
        if path.stat().st_size > most_mib * 2**20:
            limit = f"{most_mib} MiB" if most_mib % 1024 else f"{most_mib // 1024} GiB"
            raise error(f"{path} is larger than the limit of {limit}")
        return path.read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not UTF-8 text (bad byte at offset {cause.start}); save it as UTF-8") from None


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Makes a failure to write an `OSError` that names `path`. `torch.save` hides one behind a `RuntimeError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        raise OSError(cause.errno, cause.strerror, str(path)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. After any failure, what was there is still there."""
    with writing_to(path):
        if path.exists() and not path.is_file():  # A pipe or a terminal.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name[-200:]}.partial")
        try:
            with draft.open("wb") as file:
                if target.exists():
                    target.open("ab").close()  # A file that is read-only stays as it is.
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
