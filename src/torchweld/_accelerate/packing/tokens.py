"""Which positions of a padded batch are real tokens, and where each goes in the packed row."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchweld._ops.dense.take_rows.api import take_rows_into

_SCORED_PADDING = (
    "the loss has a gradient at a padded position, where pack=True gives zeros and not the padded model's values. "
    "Leave those positions out of the loss, or turn pack off."
)
_CALLS_CHECKED_AT_ONCE, _MOST_TABLES = 64, 8


def bucket(count: int) -> int:
    """The packed row's length. CUDA graphs need few lengths, so it is rounded up, by an eighth at most when long."""
    step = 64 if count <= 512 else max(256, 1 << (count.bit_length() - 4))
    return -(-count // step) * step


def identity_of(tensor: Tensor) -> tuple[Any, ...]:
    """The same for views of the same values, for as long as one of them lives."""
    return (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        0 if tensor.is_inference() else tensor._version,
    )


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array).to(device, non_blocking=True)


class LostGradients:
    """Notices a gradient that arrives at a padded position, and that the padded model would have passed on.

    A loss that uses padded positions does so from the start, so only the first calls are worth a wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.flag = torch.zeros((), dtype=torch.int32, device=device)
        self._calls = 0

    def check(self) -> None:
        self._calls += 1
        if self._calls <= _CALLS_CHECKED_AT_ONCE and self.flag.item():
            self._calls = 0
            self.flag.zero_()
            raise RuntimeError(_SCORED_PADDING)


class Tokens:
    """
    Attributes:
        real: `[batch, length]`, on the host.
        count: The packed row's length, with the filler at its end. The filler repeats the last token and gets no
            gradient. Zeros would not do: at zero, a norm written with `sqrt` gives its weights NaN.
    """

    def __init__(self, real: np.ndarray, lost: LostGradients) -> None:
        self.real, self.shape, self.lost = real, real.shape, lost
        positions = real.ravel().nonzero()[0]
        used, count = len(positions), bucket(len(positions))
        self.count, self._has_padding = count, used < real.size
        maps = np.full(2 * count + real.size, -1, np.int32)
        maps[:used] = maps[count : count + used] = positions
        maps[used:count] = positions[-1]
        maps[2 * count :][positions] = np.arange(used)
        on_device = to_device(maps, lost.flag.device)
        self._sources, self._positions, self._places = on_device.split_with_sizes([count, count, real.size])
        self._tables: dict[Any, tuple[Tensor, Tensor]] = {}

    def pack(self, padded: Tensor, out: Tensor | None = None) -> Tensor:
        """The real tokens' rows. Like the next two, it is outside autograd."""
        out = padded.new_empty(self.count, padded.shape[-1]) if out is None else out
        return take_rows_into(out, padded, self._sources)

    def pack_gradient(self, padded: Tensor, out: Tensor | None = None) -> Tensor:
        out = padded.new_empty(self.count, padded.shape[-1]) if out is None else out
        take_rows_into(out, padded, self._positions, self._places, self.lost.flag)
        if self._has_padding:
            self.lost.check()
        return out

    def unpack(self, packed: Tensor) -> Tensor:
        """`[batch, length, width]`, with zeros for the padding."""
        return take_rows_into(packed.new_empty(*self.shape, packed.shape[1]), packed, self._places)

    def table(self, table: Tensor, batch: int | None, tokens: int) -> Tensor:
        """A tensor that broadcasts against the padded tokens, for the packed ones. All layers share the result."""
        key = identity_of(table), batch, tokens
        if key in self._tables and not table.requires_grad:
            return self._tables[key][1]
        positions, length = self._sources, self.shape[1]
        if batch is None:
            packed = table.index_select(tokens, positions)
        else:
            leading = table[(None,) * (-min(batch, tokens) - table.dim())].movedim((batch, tokens), (0, 1))
            picked = leading.expand(*self.shape, *leading.shape[2:])[positions // length, positions % length]
            packed = picked[None].movedim((0, 1), (batch, tokens))
        if not table.requires_grad:
            self._tables = dict([*self._tables.items()][1 - _MOST_TABLES :]) | {key: (table, packed)}
        return packed


class Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, tokens: Tokens) -> Tensor:
        ctx.tokens = tokens
        return tokens.pack(padded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tokens.unpack(grad), None


class Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, tokens: Tokens) -> Tensor:
        ctx.tokens = tokens
        return tokens.unpack(packed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tokens.pack_gradient(grad), None
