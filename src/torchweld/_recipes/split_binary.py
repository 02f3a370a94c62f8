"""NVIDIA's split binary click logs: arrays with no header, which `feature_spec.yaml` describes."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

from torchweld._recipes.clicks import Clicks, digest, prefetched, rebatched
from torchweld._recipes.recipe import InputError

_PART_ROWS = 2**16


class _File(NamedTuple):
    path: Path
    row: np.dtype

    def rows(self) -> int:
        count, rest = divmod(self.path.stat().st_size, self.row.itemsize)
        if rest:
            raise InputError(f"{self.path} ends in the middle of row {count + 1}")
        return count


class _Split:
    def __init__(self, spec: dict[str, Any], name: str, folder: Path) -> None:
        self._features, self._channels, self._files = spec["feature_spec"], spec["channel_spec"], []
        for chunk in spec["source_spec"][name]:
            if chunk["type"] != "split_binary" or len(chunk["files"]) != 1:
                raise ValueError("each source must be of type split_binary, with one file")
            row = np.dtype([(feature, str(self._features[feature]["dtype"])) for feature in chunk["features"]])
            self._files.append(_File(folder / chunk["files"][0], row))
        self._paths = {feature: file.path for file in self._files for feature in file.row.names or ()}
        if missing := set(itertools.chain(*self._channels.values())) - self._paths.keys():
            raise ValueError(f"{name} has no file for {min(missing)}")
        shortest, longest = (extreme(self._files, key=_File.rows) for extreme in (min, max))
        self.rows = shortest.rows()
        if self.rows == 0 or self.rows != longest.rows():
            others = f", but {longest.path} has {longest.rows()}" if longest.rows() else ""
            raise InputError(f"{shortest.path} has {self.rows} rows{others}")

    def _checked(self, feature: str, values: np.ndarray, channel: str, start: int) -> np.ndarray:
        if channel == "numerical":
            good, expected = np.isfinite(values), "finite"
        else:
            bound = 2 if channel == "label" else int(self._features[feature]["cardinality"])
            values = values.view(np.uint8) if values.dtype == bool else values
            good, expected = (values >= 0) & (values <= bound - 1), f"from 0 to {bound - 1}"
        if not good.all():
            place = f"{self._paths[feature]}: row {start + good.argmin() + 1}"
            raise InputError(f"cannot read {place}: {feature} must be {expected}, got {values[good.argmin()]}")
        return values

    def read(self, start: int, count: int) -> Clicks:
        """Fewer rows if the files end."""
        arrays = [np.fromfile(path, row, count, offset=start * row.itemsize) for path, row in self._files]
        columns = {feature: array[feature] for array in arrays for feature in array.dtype.names or ()}

        def channel(name: str, dtype: torch.dtype) -> torch.Tensor:
            values = [self._checked(feature, columns[feature], name, start) for feature in self._channels[name]]
            return torch.from_numpy(np.stack(values)).t().to(dtype, memory_format=torch.contiguous_format).contiguous()

        return Clicks(
            channel("numerical", torch.float32),
            channel("categorical", torch.int64),
            channel("label", torch.float32)[:, 0],
        )


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    except KeyError as error:
        raise InputError(f"{path} lacks the entry {error}") from None
    except (TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a feature spec: an entry is empty or of the wrong kind ({error})") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} is not a feature spec: {' '.join(str(error).split())}") from None


class SplitBinaryRows:
    """The rows of the `test` files."""

    def __init__(self, path: Path) -> None:
        with _naming(path):
            self._spec = spec = yaml.safe_load(path.read_bytes())
            self._test = _Split(spec, "test", path.parent)
            features = [spec["feature_spec"][name] for name in spec["channel_spec"]["categorical"]]
            self.cardinalities = [int(feature["cardinality"]) for feature in features]
            self.numbers = self._test.read(0, 1).numbers.shape[1]
        self.notes = [f"Reading the test files of {path}."]

    def parts(self) -> Iterator[Clicks]:
        return (self._test.read(start, _PART_ROWS) for start in range(0, self._test.rows, _PART_ROWS))


class SplitBinaryClicks(SplitBinaryRows):
    """It trains on the `train` files, and holds out the start of the `test` files."""

    def __init__(self, path: Path, held_out: int) -> None:
        super().__init__(path)
        with _naming(path):
            self._train, self._held_out = _Split(self._spec, "train", path.parent), self._test.read(0, held_out)
        self.rows, self.digest = self._train.rows, digest(self._held_out)
        self.description, self.notes = f"{self.rows:,} clicks from {path}", [f"Reading the train files of {path}."]

    def parts(self) -> Iterator[Clicks]:
        return iter([self._held_out])

    def _parts(self, start: int, size: int) -> Iterator[Clicks]:
        while True:
            part = self._train.read(start % self._train.rows, size)
            start += len(part.labels)
            yield part

    def batches(self, size: int, skipped: int, device: torch.device) -> Iterator[Clicks]:
        return prefetched(rebatched(self._parts(skipped * size, size), size), device)
