"""Reads the text files that users give the command."""

from pathlib import Path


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
