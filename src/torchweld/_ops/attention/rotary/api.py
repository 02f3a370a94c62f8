"""Rotary embedding: checks, functions and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_boundaries, check_broadcasts, check_float, check_operand
from torchweld._core.library import distinct
from torchweld._core.portable import is_recording, keyword_only, recorded_as
from torchweld._core.precision import upcast
from torchweld._ops.attention.rotary import portable, reference
from torchweld._ops.attention.rotary.autograd import Rotary


def _packed_positions(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Each token's place in its own sequence."""
    token = torch.arange(tokens, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    sequence = torch.searchsorted(cu_seqlens.contiguous(), token, right=True) - 1
    return torch.where(token < cu_seqlens[-1], token - cu_seqlens[sequence], 0)


@recorded_as(portable.rotary)
def rotary(
    input: Tensor,
    cos: Tensor,
    sin: Tensor | None = None,
    *,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Rotates pairs of channels: `input * cos + quarter_turn(input) * sin`, in the input's dtype and layout.

    Args:
        input: `[..., size]`, such as queries or keys.
        cos: A table with one column per rotated channel, whose other dimensions broadcast to the input's. Channels past
            its width are copied.
        sin: Of the same shape. Without it, `cos` holds the angles themselves.
        interleaved: Pair adjacent channels, instead of each in the first half with its match in the second.
        cu_seqlens: For packed sequences, where each begins along the first dimension, and where the last ends. The
            tables' first dimension is then the position in a sequence.
    """
    check_float("input", input)
    check_float("cos", cos)
    check_operand("sin", sin, cos.shape, input)
    if input.dim() == 0 or cos.dim() == 0 or cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= input.shape[-1]:
        shapes = f"{tuple(cos.shape)} and {tuple(input.shape)}"
        raise ValueError(f"cos must have an even number of columns, and no more than the input, got shapes {shapes}")
    if sin is None:  # The table is far smaller than the input, so this is cheaper than sines in the kernel.
        cos, sin = upcast(cos).cos(), upcast(cos).sin()
    if cu_seqlens is not None:
        check_boundaries("cu_seqlens", cu_seqlens, input)
        positions = _packed_positions(cu_seqlens, input.shape[0])
        shape = (input.shape[0], *[1] * (input.dim() - cos.dim()), *cos.shape[1:])
        cos, sin = cos.index_select(0, positions).view(shape), sin.index_select(0, positions).view(shape)
    check_broadcasts("cos", cos, (*input.shape[:-1], cos.shape[-1]), input.device)
    if use_kernels(input):
        return Rotary.apply(*distinct(input, cos, sin), reference.Pairing(interleaved, interleaved), input.dtype)
    return reference.rotary(input, cos, sin, interleaved)


@recorded_as(portable.rotary_2d)
def rotary_2d(
    input: Tensor, cos_h: Tensor, sin_h: Tensor, cos_w: Tensor, sin_w: Tensor, *, interleaved: bool = False
) -> Tensor:
    """`rotary` on `[batch, height, width, heads, size]`: half the channels turn by their row, and half by their column.

    The tables are `[positions, size / 2]`, with at least as many positions as the image has rows or columns.
    """
    check_float("input", input)
    if input.dim() != 5 or input.shape[-1] % 4:
        raise ValueError(f"input must be [batch, height, width, heads, a multiple of 4], got {tuple(input.shape)}")
    _, height, width, _, size = input.shape
    tables = {"cos_h": (cos_h, height), "sin_h": (sin_h, height), "cos_w": (cos_w, width), "sin_w": (sin_w, width)}
    for name, (table, length) in tables.items():
        check_operand(name, table[:length], (length, size // 2), input)
    cos, sin = portable.image_table(cos_h, cos_w, height, width), portable.image_table(sin_h, sin_w, height, width)
    return rotary(input.unflatten(-1, (2, size // 2)), cos, sin, interleaved=interleaved).flatten(-2)


class RotaryEmbedding(torch.nn.Module):
    """`rotary` on `[..., length, heads, size]`, with the usual speeds. It has no state.

    Args:
        dim: How many of each head's channels turn. The rest are copied.
        base: Pair `i` turns by `base ** (-2 * i / dim)` for each position.
        interleaved: Pair adjacent channels, instead of each in the first half with its match in the second.
    """

    def __init__(self, dim: int, base: float = 10000.0, *, interleaved: bool = False) -> None:
        if dim <= 0 or dim % 2:
            raise ValueError(f"dim must be positive and even, got {dim}")
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def tables(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """`cos` and `sin` for `rotary`, as `[*positions.shape, 1, dim]`. Layers can share them."""
        return portable.tables(positions, self.dim, self.base, self.interleaved)

    @keyword_only("cu_seqlens")
    def forward(self, input: Tensor, positions: Tensor | None = None, cu_seqlens: Tensor | None = None) -> Tensor:
        """Rotates queries or keys.

        Args:
            input: `[..., length, heads, size]`.
            positions: `[length]` or `[..., length]`; 0 to `length - 1` by default.
            cu_seqlens: For packed sequences, as `rotary` takes it. Each sequence then starts at the first position.
        """
        if torch.jit.is_scripting() or is_recording():
            return portable.rotary_embedding(input, positions, cu_seqlens, self.dim, self.base * 1.0, self.interleaved)
        if input.dim() < 3:
            raise ValueError(f"input must be [..., length, heads, size], got {tuple(input.shape)}")
        if positions is None:
            positions = torch.arange(input.shape[-3], device=input.device)
        return rotary(input, *self.tables(positions), interleaved=self.interleaved, cu_seqlens=cu_seqlens)
