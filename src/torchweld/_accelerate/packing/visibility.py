"""Which keys each real token of a padded batch sees.

The GPU is idle while this runs, so it keeps to few NumPy calls, on the real tokens only.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.tokens import to_device


class Visibility(NamedTuple):
    """
    Attributes:
        real: `[batch, length]`, on the host.
        first, last: For each real token, the places in the packed row of the first and the last key that it sees.
    """

    real: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @property
    def is_causal(self) -> bool:
        return bool((self.last <= np.arange(len(self.last))).all())

    def ranges(self, count: int, device: torch.device) -> Tensor:
        """As `ranged_attention` takes them."""
        first, last, used = self.first, self.last, len(self.first)
        ranges, keys = np.empty((4, count), np.int32), np.arange(used)
        ranges[0, :used], ranges[1, :used] = first, last + 1
        # A key's queries lie between the first whose range reaches it and the last whose range has begun by then.
        ranges[2, :used] = np.maximum.accumulate(last).searchsorted(keys)
        ranges[3, :used] = np.minimum.accumulate(first[::-1])[::-1].searchsorted(keys, "right")
        # The filler sees the last key, so that its result is not zero. It has no gradient to give that key.
        ranges[:, used:] = [[used - 1], [used], [0], [0]]
        return to_device(ranges, device)


def without_padding(batch: int, length: int, is_causal: bool) -> Visibility:
    places = np.arange(batch * length)
    first = places - places % length
    return Visibility(np.ones((batch, length), bool), first, places if is_causal else first + length - 1)


def read_mask(mask: Tensor, batch: int, length: int) -> Visibility:
    """A real token is one that sees itself. Reading the mask waits for the device."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[1] != 1 or mask.requires_grad or mask.shape[3] != length:
        raise Unpackable("its attention has a bias, or a mask for each head")
    mask = mask[:, 0].expand(batch, length, length)
    visible = mask if mask.dtype == torch.bool else mask == 0
    is_real = visible.diagonal(dim1=1, dim2=2)
    stray = visible > is_real[:, None]
    if mask.dtype != torch.bool:
        stray |= ~visible & (mask > torch.finfo(mask.dtype).min / 2)
    flags = visible.view(torch.uint8)
    parts = is_real, stray.any(2), visible.sum(2), flags.argmax(2), flags.flip(2).argmax(2)
    summary = torch.stack(parts).cpu().numpy()
    real = summary[0].astype(bool)
    positions = real.ravel().nonzero()[0]
    strays, seen, first, from_end = summary[1:].reshape(4, -1).take(positions, 1)
    places, row_starts = real.cumsum() - 1, positions - positions % length
    first, last = places[row_starts + first], places[row_starts + (length - 1) - from_end]
    if len(positions) == 0 or strays.any() or (last - first + 1 != seen).any():
        raise Unpackable("its attention mask does not give each real token one run of real keys, or is a bias")
    return Visibility(real, first, last)
