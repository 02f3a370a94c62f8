"""The block-sparse convolutions as modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchweld._ops.block_layers.linear import BlockSparseLayer
from torchweld._ops.block_matmul.api import Sizes, block_sparse_conv, block_sparse_conv_transpose, per_axis


class _BlockSparseConv(BlockSparseLayer):
    _dims: ClassVar[int]

    def __init__(
        self,
        layout: Any,
        block_size: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | None = None,
        weight_norm: bool = False,
    ) -> None:
        taps = per_axis("kernel_size", kernel_size, self._dims, 1)
        super().__init__(layout, block_size, taps, bias, gate, weight_norm, device=device, dtype=dtype)
        self.kernel_size, self.stride = taps, per_axis("stride", stride, self._dims, 1)
        self.padding = per_axis("padding", padding, self._dims, 0)
        self.dilation = per_axis("dilation", dilation, self._dims, 1)

    def forward(self, input: Tensor) -> Tensor:
        weight, layout = self._normalized(), self.layouts["layout"]
        return block_sparse_conv(
            input, weight, layout, self.bias, self.stride, self.padding, self.dilation, gate=self.gate
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class _BlockSparseConvTranspose(_BlockSparseConv):
    def __init__(
        self,
        layout: Any,
        block_size: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        bias: bool = True,
        dilation: Sizes = 1,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        gate: str | None = None,
        weight_norm: bool = False,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(layout, block_size, *geometry, bias, device, dtype, gate=gate, weight_norm=weight_norm)
        self.output_padding = per_axis("output_padding", output_padding, self._dims, 0)

    def forward(self, input: Tensor) -> Tensor:
        return block_sparse_conv_transpose(
            input, self._normalized(), self.layouts["layout"], self.bias, self.stride, self.padding,
            self.output_padding, self.dilation, gate=self.gate,
        )  # fmt: skip


class BlockSparseConv1d(_BlockSparseConv):
    """`block_sparse_conv` on `[batch, channels, length]`, with the options of `BlockSparseLinear`."""

    _dims = 1


class BlockSparseConv2d(_BlockSparseConv):
    """`block_sparse_conv` on images, with the options of `BlockSparseLinear`."""

    _dims = 2


class BlockSparseConv3d(_BlockSparseConv):
    """`block_sparse_conv` on volumes, with the options of `BlockSparseLinear`."""

    _dims = 3


class BlockSparseConvTranspose1d(_BlockSparseConvTranspose):
    """The transposed `BlockSparseConv1d`, with an `output_padding` keyword. `to_dense` has outputs first."""

    _dims = 1


class BlockSparseConvTranspose2d(_BlockSparseConvTranspose):
    """The transposed `BlockSparseConv2d`, with an `output_padding` keyword. `to_dense` has outputs first."""

    _dims = 2


class BlockSparseConvTranspose3d(_BlockSparseConvTranspose):
    """The transposed `BlockSparseConv3d`, with an `output_padding` keyword. `to_dense` has outputs first."""

    _dims = 3
