"""FP8 copies of weights, kept from one call to the next where weights are used again before they change.

Torch does not count every write: not one through `.data`, nor one by a replayed CUDA graph. So whether a copy is up to
date is decided on the GPU, by a checksum of the weights. The host decides only whether a copy is worth its memory, and
that never changes a result.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweld._ops.dense.fp8.formats import VALUES

_SHARE_OF_MEMORY = 1 / 8


class Copies(NamedTuple):
    by_rows: Tensor
    scales: Tensor
    by_columns: Tensor
    scale: Tensor
    checksums: Tensor


@dataclasses.dataclass
class _History:
    layout: tuple[Any, ...]
    version: int = -1
    copies: Copies | None = None


# For the first weight of a stack, and then for the stack.
_HISTORIES = WeakIdKeyDictionary()


def kept_copies(weights: Sequence[Tensor], transposed: bool = False) -> Copies | None:
    """The buffers for these stacked weights, which stay as long as the weights do; None while they get none.

    They get them if they are frozen, or once a second micro-batch finds them with a gradient and unchanged. A step
    with one forward for each update has no use for them, and holds a layer's copy only while that layer runs.
    """
    first = weights[0]
    if type(first) is not torch.nn.Parameter or first.is_inference():
        return None
    width = first.shape[-2 if transposed else -1]
    shape = sum([weight.numel() for weight in weights]) // width, width
    histories, key = _HISTORIES.setdefault(first, {}), (transposed, *map(id, weights))
    history, layout = histories.get(key), (first.device, first.dtype, shape)
    if history is None or history.layout != layout:
        history = histories[key] = _History(layout)
    if history.copies is None:
        is_reused = not first.requires_grad or (history.version == first._version and first.grad is not None)
        history.version = first._version
        if is_reused and _has_room(first.device, 2 * shape[0] * shape[1]):
            history.copies = _allocate(first.device, *shape)
    return history.copies


def is_sharded(module: torch.nn.Module) -> bool:
    """FSDP gathers such a module's weights only while it runs. A kept copy would undo that saving."""
    return getattr(module, "_is_fsdp_managed_module", False)


def forget_copies(weights: Iterable[Tensor]) -> None:
    for weight in weights:
        _HISTORIES.pop(weight, None)


def _has_room(device: torch.device, size: int) -> bool:
    if device.type != "cuda":
        return True
    if torch.cuda.is_current_stream_capturing():
        return False
    kept = (history.copies for histories in _HISTORIES.values() for history in histories.values())
    size += sum(2 * copies.by_rows.numel() for copies in kept if copies and copies.by_rows.device == device)
    return size <= _SHARE_OF_MEMORY * torch.cuda.get_device_properties(device).total_memory


def _allocate(device: torch.device, rows: int, width: int) -> Copies:
    with torch.inference_mode(False):
        return Copies(
            torch.empty(rows, width, dtype=VALUES, device=device),
            torch.empty(rows, dtype=torch.float32, device=device),
            torch.empty(width, rows, dtype=VALUES, device=device),
            torch.empty((), dtype=torch.float32, device=device),
            torch.full((rows,), -1, dtype=torch.int64, device=device),  # No checksum is negative.
        )
