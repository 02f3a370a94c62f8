"""The block-sparse convolutions as modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from torchweld._ops.blocksparse.layers.linear import BlockSparseLayer
from torchweld._ops.blocksparse.matmul.api import Sizes, block_sparse_conv, block_sparse_conv_transpose, per_axis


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
    """`torch.nn.Conv1d` between only some blocks of channels, on `block_sparse_conv`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`. The other arguments are torch's,
    with the padding in numbers only.
    """

    _dims = 1


class BlockSparseConv2d(_BlockSparseConv):
    """`torch.nn.Conv2d` between only some blocks of channels, on `block_sparse_conv`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`. The other arguments are torch's,
    with the padding in numbers only.
    """

    _dims = 2


class BlockSparseConv3d(_BlockSparseConv):
    """`torch.nn.Conv3d` between only some blocks of channels, on `block_sparse_conv`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`. The other arguments are torch's,
    with the padding in numbers only.
    """

    _dims = 3


class BlockSparseConvTranspose1d(_BlockSparseConvTranspose):
    """`torch.nn.ConvTranspose1d` between only some blocks of channels, on `block_sparse_conv_transpose`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`, and the other arguments are
    torch's. Unlike torch's weight, the layout and `to_dense` have outputs before inputs.
    """

    _dims = 1


class BlockSparseConvTranspose2d(_BlockSparseConvTranspose):
    """`torch.nn.ConvTranspose2d` between only some blocks of channels, on `block_sparse_conv_transpose`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`, and the other arguments are
    torch's. Unlike torch's weight, the layout and `to_dense` have outputs before inputs.
    """

    _dims = 2


class BlockSparseConvTranspose3d(_BlockSparseConvTranspose):
    """`torch.nn.ConvTranspose3d` between only some blocks of channels, on `block_sparse_conv_transpose`.

    `layout`, `block_size`, `gate` and `weight_norm` are those of `BlockSparseLinear`, and the other arguments are
    torch's. Unlike torch's weight, the layout and `to_dense` have outputs before inputs.
    """

    _dims = 3
