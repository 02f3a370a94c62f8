"""Puts the integer tables that describe lists of tensors on the device, without a sync."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# A captured graph copies from these buffers on every replay, and nothing says when the graph is gone.
_CAPTURED_SOURCES: list[Tensor] = []


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def addresses_of(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    source = torch.from_numpy(values)
    if device.type == "cpu":
        return source
    source = source.pin_memory()
    if capturing():
        _CAPTURED_SOURCES.append(source)
    return source.to(device, non_blocking=True)


def _build(values: tuple[int, ...], repeats: bool, device: torch.device, _stream: int | None) -> Tensor:
    if repeats:
        return upload(np.repeat(np.arange(len(values), dtype=np.int32), values), device)
    return upload(np.array(values, dtype=np.int64), device)


# The allocator hands gradients the same few addresses step after step, so tables are looked up by their content.
_build_once = functools.lru_cache(maxsize=256)(_build)


def _table(values: Sequence[int], repeats: bool, device: torch.device) -> Tensor:
    stream = torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None
    return (_build if capturing() else _build_once)(tuple(values), repeats, device, stream)


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    return _table(values, False, device)


def owners(counts: Sequence[int], device: torch.device) -> Tensor:
    """`i`, repeated `counts[i]` times: the tensor that each program of a launch works on."""
    return _table(counts, True, device)
