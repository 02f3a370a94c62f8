"""Which blocks of a matrix are stored."""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_float

BLOCK_SIZES = (8, 16, 32, 64, 128)
_Derived = TypeVar("_Derived")
_LIVE: "weakref.WeakValueDictionary[str, BlockLayout]" = weakref.WeakValueDictionary()


def as_flags(layout: Any, dims: tuple[int, ...] = (2, 3)) -> np.ndarray:
    """A copy of a layout as booleans, from a `BlockLayout`, or a tensor or array of booleans or of zeros and ones."""
    layout = layout.mask if isinstance(layout, BlockLayout) else layout
    values = np.asarray(layout.numpy(force=True) if isinstance(layout, Tensor) else layout)
    if values.ndim not in dims or values.size == 0:
        raise ValueError(f"layout must have {' or '.join(map(str, dims))} dimensions, none empty, got {values.shape}")
    if values.dtype != bool and not np.isin(values, (0, 1)).all():
        raise ValueError("layout must hold only booleans, or zeros and ones")
    return values.astype(bool, order="C")


class BlockLayout:
    """A fixed layout, which keeps the tables that the kernels derive from it. Equal layouts are one object.

    Blocks are stored in row-major order. A layout with heads acts as one matrix with the heads along its diagonal.

    Args:
        layout: `[block rows, block columns]` or `[heads, block rows, block columns]`; True where a block is stored.

    Attributes:
        shape: That of `layout`.
        grid: The block rows and block columns of that one matrix.
        blocks: How many are stored.
    """

    shape: tuple[int, ...]
    grid: tuple[int, int]
    blocks: int
    _key: str
    _mask: Tensor
    _coordinates: Tensor
    _derived: dict[tuple[Any, ...], Any]

    def __new__(cls, layout: Any) -> "BlockLayout":
        flags = as_flags(layout)
        key = f"{flags.shape}{hashlib.sha256(np.packbits(flags).tobytes()).hexdigest()[:32]}"
        if (self := _LIVE.get(key)) is None:
            self = _LIVE[key] = super().__new__(cls)
            by_head = flags.reshape(-1, *flags.shape[-2:])
            (heads, height, width), (head, row, column) = by_head.shape, by_head.nonzero()
            self._key, self.shape, self.grid, self.blocks = key, flags.shape, (heads * height, heads * width), len(row)
            with torch.inference_mode(False):
                self._mask = torch.from_numpy(flags)
                self._coordinates = torch.from_numpy(np.stack([head * height + row, head * width + column]))
            self._derived = {}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLayout, (self.mask,)

    def __repr__(self) -> str:
        return f"BlockLayout({self.blocks} of {' x '.join(map(str, self.shape))} blocks)"

    @property
    def mask(self) -> Tensor:
        """A copy of the layout, as booleans on the CPU."""
        return self._mask.clone()

    def coordinates(self, device: torch.device | str = "cpu") -> Tensor:
        """`[2, blocks]`: each stored block's row and column. Do not change it."""
        if torch.compiler.is_compiling():
            return self._coordinates.to(device)
        return self._derive(_coordinates_on, torch.device(device))

    def _derive(self, make: Callable[..., _Derived], *options: Any) -> _Derived:
        """`make(self, *options)`, kept as long as the layout, since a captured graph goes on reading it."""
        key = (make, *options)
        if key not in self._derived:
            with torch.inference_mode(False):
                self._derived[key] = make(self, *options)
        return self._derived[key]


def _coordinates_on(layout: BlockLayout, device: torch.device) -> Tensor:
    return layout._coordinates.to(device)


def find_layout(key: str) -> BlockLayout:
    """An operator cannot take an object, so it takes the layout's key."""
    if (layout := _LIVE.get(key)) is None:
        raise RuntimeError("a compiled graph needs a BlockLayout that no longer exists; keep a reference to it")
    return layout


def check_layout(layout: BlockLayout, heads: bool = False) -> None:
    if not isinstance(layout, BlockLayout):
        raise TypeError(f"layout must be a torchweld.blocksparse.BlockLayout, got {type(layout).__name__}")
    if len(layout.shape) == 3 and not heads:
        raise ValueError(f"layout must be [out blocks, in blocks], got shape {layout.shape}")


def check_blocks(name: str, blocks: Tensor, layout: BlockLayout, axis: int) -> int:
    """Checks a tensor that has the layout's blocks along `axis`, and returns the block size."""
    check_float(name, blocks)
    if blocks.dim() < 3 or blocks.shape[axis] != layout.blocks or blocks.shape[-1] != blocks.shape[-2]:
        raise ValueError(f"{name} must hold the layout's {layout.blocks} square blocks, got {tuple(blocks.shape)}")
    check_choice("the block size", blocks.shape[-1], BLOCK_SIZES)
    return blocks.shape[-1]
