"""A gain and a bias for the outputs of a convolution that read its padding."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.checks import check_float
from torchweld._core.portable import move_axis, refuse_scripting
from torchweld._ops.blocksparse.matmul.api import Sizes, per_axis
from torchweld._ops.norm.channel_norm.api import channel_affine


def _padded_taps(size: int, taps: int, stride: int, padding: int, dilation: int, extra: int | None) -> list[frozenset]:
    """For each output along one axis, the taps that fall outside the input. `extra` is a transposed one's padding."""
    reach = dilation * (taps - 1) - 2 * padding
    if extra is None:
        starts, step, last = range(-padding, size - reach - padding, stride), dilation, size - 1
    else:  # The holes that a stride leaves between inputs are not edges.
        last = (size - 1) * stride
        starts, step = range(padding, padding + last + reach + extra + 1), -dilation
    return [frozenset(tap for tap in range(taps) if not 0 <= start + tap * step <= last) for start in starts]


class ConvEdgeBias(torch.nn.Module):
    """A learned gain and bias for the outputs of a convolution that read its padding. The interior passes unchanged.

    It follows the convolution. The arguments not listed here are that layer's.

    Args:
        num_features: The convolution's output channels.
        input_size: The size of its input, without batch and channels.
        transposed: Whether it is a transposed convolution.

    Attributes:
        weight: `[kinds of edge, channels]`, in order of first position. Outputs whose padded taps are the same are of
            one kind.
        bias: Of the same shape.
    """

    _kinds: Tensor

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        num_features: int,
        input_size: Sequence[int],
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        transposed: bool = False,
        output_padding: Sizes = 0,
    ) -> None:
        super().__init__()
        dims = len(input_size)
        taps = per_axis("kernel_size", kernel_size, dims, 1)
        axes = list(
            map(
                _padded_taps, input_size, taps, per_axis("stride", stride, dims, 1),
                per_axis("padding", padding, dims, 0), per_axis("dilation", dilation, dims, 1),
                per_axis("output_padding", output_padding, dims, 0) if transposed else [None] * dims,
            )
        )  # fmt: skip
        if not axes or not all(axes):
            raise ValueError(f"input_size must be large enough for {taps} taps, got {tuple(input_size)}")
        numbers: dict[tuple | None, int] = {(frozenset(),) * dims: 0}
        kinds = [
            # Where all of one axis's taps are padded, so are all the taps, whatever the other axes say.
            numbers.setdefault(None if any(map(int.__eq__, map(len, padded), taps)) else padded, len(numbers))
            for padded in itertools.product(*axes)
        ]
        self._host_kinds = torch.tensor(kinds, device="cpu").view(*map(len, axes))
        self.weight = torch.nn.Parameter(torch.empty(len(numbers) - 1, num_features, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty_like(self.weight))
        self.reset_parameters()
        self._place_kinds()
        self.register_load_state_dict_post_hook(ConvEdgeBias._place_kinds)

    def _place_kinds(self, *_: Any) -> None:
        """It is not saved, so `to_empty` or a load with `assign=True` would leave it wrong."""
        self.register_buffer("_kinds", self._host_kinds.to(self.weight.device, copy=True), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place_kinds()
        return self

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        check_float("input", input)
        if input.shape[1:] != (shape := (self.weight.shape[1], *self._kinds.shape)):
            raise ValueError(f"input must be a batch of the convolution's outputs {shape}, got {tuple(input.shape)}")
        # Each channel of each position is a channel of one affine map, in the order of the input's memory.
        axis = -1 if input.stride(1) == 1 else 1
        weight, bias = (
            move_axis(F.embedding(self._kinds, F.pad(table, (0, 0, 1, 0), value=interior), 0), -1, min(axis, 0))
            for table, interior in ((self.weight, 1.0), (self.bias, 0.0))
        )
        ordered = move_axis(input, 1, axis)
        return move_axis(channel_affine(ordered.flatten(1), weight.flatten(), bias.flatten()).view_as(ordered), axis, 1)
