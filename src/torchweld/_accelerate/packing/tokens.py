"""Which positions of a padded batch are real tokens, where each goes in the packed row, and which keys each sees."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchweld._accelerate.packing import Unpackable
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


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array.astype(np.int32)).to(device, non_blocking=True)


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
        positions = np.flatnonzero(real)
        self.count, self._has_padding = bucket(len(positions)), len(positions) < real.size
        places = np.where(real.ravel(), np.cumsum(real) - 1, -1)
        filler = 0, self.count - len(positions)
        maps = np.pad(positions, filler, "edge"), np.pad(positions, filler, constant_values=-1), places
        maps_on_device = _to_device(np.concatenate(maps), lost.flag.device)
        self._sources, self._positions, self._places = maps_on_device.split([self.count, self.count, real.size])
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


class Visibility(NamedTuple):
    """As `[batch, length]` on the host: whether each position is real, and the first and last key that it sees."""

    real: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @property
    def is_causal(self) -> bool:
        return bool((self.last <= np.arange(self.real.shape[1]))[self.real].all())

    def ranges(self, count: int, device: torch.device) -> Tensor:
        """As `ranged_attention` takes them."""
        places = (np.cumsum(self.real) - 1).reshape(self.real.shape)
        start, last = (np.take_along_axis(places, key, 1)[self.real] for key in (self.first, self.last))
        keys = np.arange(len(start))
        # A key's queries lie between the first whose range reaches it and the last whose range has begun by then.
        first_query = np.searchsorted(np.maximum.accumulate(last), keys)
        query_end = np.searchsorted(np.minimum.accumulate(start[::-1])[::-1], keys, side="right")
        # The filler sees the last key, so that its result is not zero. It has no gradient to give that key.
        filler = np.tile([[len(keys) - 1], [len(keys)], [0], [0]], count - len(keys))
        return _to_device(np.hstack([np.stack([start, last + 1, first_query, query_end]), filler]), device)


def without_padding(batch: int, length: int, is_causal: bool) -> Visibility:
    last = np.arange(length) if is_causal else np.full(length, length - 1)
    return Visibility(np.ones((batch, length), bool), np.zeros((batch, length), int), np.tile(last, (batch, 1)))


def read_mask(mask: Tensor, batch: int, length: int) -> Visibility:
    """A real token is one that sees itself. Reading the mask waits for the device."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[1] != 1 or mask.requires_grad or mask.shape[3] != length:
        raise Unpackable("its attention has a bias, or a mask for each head")
    mask = mask[:, 0].expand(batch, length, length)
    visible = mask if mask.dtype == torch.bool else mask == 0
    real = visible.diagonal(dim1=1, dim2=2)
    stray = visible & ~real[:, None]
    if mask.dtype != torch.bool:
        stray |= ~visible & (mask > torch.finfo(mask.dtype).min / 2)
    flags = visible.view(torch.uint8)
    summary = torch.stack([real, stray.any(2), visible.sum(2), flags.argmax(2), flags.flip(2).argmax(2)])
    is_real, strays, count, first, from_end = summary.cpu().numpy()
    visibility = Visibility(is_real.astype(bool), first, length - 1 - from_end)
    places = np.cumsum(is_real, 1)
    between = np.take_along_axis(places, visibility.last, 1) - np.take_along_axis(places, first, 1) + 1
    if not visibility.real.any() or strays[visibility.real].any() or (between != count)[visibility.real].any():
        raise Unpackable("its attention mask does not give each real token one run of real keys, or is a bias")
    return visibility
