"""FP8 copies of weights, kept from one call to the next where weights are used again before they change.

Torch does not count every write: not one through `.data`, nor one by a replayed CUDA graph. So whether a copy is up to
date is decided on the GPU, by a checksum of the weights. The host decides only whether a copy is worth its memory, and
that never changes a result.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchweld._ops.dense.fp8.formats import VALUES

_SHARE_OF_MEMORY = 1 / 8


class Copies(NamedTuple):
    by_rows: Tensor
    scales: Tensor
    by_columns: Tensor
    checksums: Tensor


@dataclasses.dataclass
class _History:
    version: int
    copies: Copies | None = None


# For the first weight of a stack, by the stack's device, dtype and sizes.
_HISTORIES = WeakIdKeyDictionary()


def kept_copies(weights: Sequence[Tensor]) -> Copies | None:
    """The buffers for these stacked weights, which stay as long as the weights do; None while they get none.

    They get them when they are frozen, or once a second micro-batch finds them with a gradient and unchanged. A step
    with one forward for each update has no use for them, and holds each layer's copy only while that layer runs.
    """
    first = weights[0]
    owner = first if first._base is None else first._base
    if not isinstance(owner, torch.nn.Parameter) or owner.is_inference():
        return None
    shape = sum(weight.shape[0] for weight in weights), first.shape[1]
    histories = _HISTORIES.setdefault(owner, {})
    key = first.device, first.dtype, shape, first.storage_offset()
    if (history := histories.get(key)) is None:
        histories.clear()
        history = histories[key] = _History(-1)
    if history.copies is None:
        is_reused = history.version == owner._version and (owner.grad is not None or not owner.requires_grad)
        history.version = owner._version
        if is_reused and _has_room(first.device, 2 * shape[0] * shape[1]):
            history.copies = _allocate(first.device, *shape)
    return history.copies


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
            torch.full((rows,), -1, dtype=torch.int64, device=device),  # No checksum is negative.
        )
