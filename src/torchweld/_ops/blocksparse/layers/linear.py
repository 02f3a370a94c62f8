"""The block-sparse linear layer, and what it shares with the convolutions."""

from typing import Any, Self

import torch
from torch import Tensor

from torchweld._core.checks import check_choice, check_float, check_operand
from torchweld._core.portable import refuse_scripting
from torchweld._ops.blocksparse.matmul import reference
from torchweld._ops.blocksparse.matmul.api import block_sparse_linear, gated_blocks
from torchweld._ops.blocksparse.matmul.holder import HoldsLayouts, fill_by_fan_in_
from torchweld._ops.blocksparse.matmul.layout import BLOCK_SIZES, BlockLayout, check_layout
from torchweld._ops.blocksparse.rows.api import block_sparse_weight_norm


class BlockSparseLayer(HoldsLayouts):
    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None
    gate: Tensor | None

    __prepare_scriptable__ = refuse_scripting

    def __init__(
        self,
        layout: Any,
        block_size: int,
        taps: tuple[int, ...],
        bias: bool,
        gate: str | None,
        weight_norm: bool,
        **place: Any,
    ) -> None:
        super().__init__()
        check_layout(layout := BlockLayout(layout))
        check_choice("block_size", block_size, BLOCK_SIZES)
        check_choice("gate", gate, (None, "fixed", "learned"))
        self.block_size = block_size
        self.out_features, self.in_features = (blocks * block_size for blocks in layout.grid)
        self._hold("layout", layout, "weight", *["gate"] * (gate is not None))
        self.weight = torch.nn.Parameter(torch.empty(layout.blocks, *taps, block_size, block_size, **place))
        for name, present in (("bias", bias), ("gain", weight_norm)):
            self.register_parameter(
                name, torch.nn.Parameter(torch.empty(self.out_features, **place)) if present else None
            )
        if gate == "learned":
            self.gate = torch.nn.Parameter(torch.empty(layout.blocks, **place))
        else:
            self.register_buffer("gate", torch.empty(layout.blocks, **place) if gate else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_by_fan_in_(self.weight, self.layouts["layout"])
        for tensor, value in ((self.bias, 0.0), (self.gain, 1.0), (self.gate, 1.0)):
            if tensor is not None:
                torch.nn.init.constant_(tensor, value)

    def _normalized(self) -> Tensor:
        return (
            self.weight
            if self.gain is None
            else block_sparse_weight_norm(self.weight, self.layouts["layout"], self.gain)
        )

    def to_dense(self) -> Tensor:
        """The `[out, in, *taps]` weight that the layer applies, with its norm and gates. It is differentiable."""
        return reference.dense_weight(gated_blocks(self._normalized(), self.gate), self.layouts["layout"])

    def extra_repr(self) -> str:
        return f"{self.layouts['layout']}, block_size={self.block_size}, bias={self.bias is not None}"


class BlockSparseLinear(BlockSparseLayer):
    """A linear layer that stores and multiplies only some blocks of its weight.

    The layout is part of its `state_dict`. Loading another layout of the same shape resizes the weight to fit it.

    Args:
        layout: Boolean `[out blocks, in blocks]`, or a `BlockLayout`.
        block_size: 8, 16, 32, 64 or 128.
        bias: Whether the layer has a bias.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
        feature_dim: -1, or 0 for an input and output of `[features, ...]`.
        gate: A factor on each block, from 1: "fixed" is a buffer, which pruning sets, and "learned" a parameter.
        weight_norm: Scale each output's weights to a norm of its learned `gain`.

    Attributes:
        weight: `[blocks, block_size, block_size]`: the stored blocks, in row-major order.
    """

    def __init__(
        self,
        layout: Any,
        block_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        feature_dim: int = -1,
        gate: str | None = None,
        weight_norm: bool = False,
    ) -> None:
        check_choice("feature_dim", feature_dim, (-1, 0))
        super().__init__(layout, block_size, (), bias, gate, weight_norm, device=device, dtype=dtype)
        self.feature_dim = feature_dim

    def forward(self, input: Tensor) -> Tensor:
        return block_sparse_linear(
            input, self._normalized(), self.layouts["layout"], self.bias, gate=self.gate, feature_dim=self.feature_dim
        )

    @classmethod
    @torch.no_grad()
    def _from_blocks(cls, blocks: Tensor, layout: BlockLayout, bias: Tensor | None, **options: Any) -> Self:
        layer = cls(layout, blocks.shape[-1], bias is not None, blocks.device, blocks.dtype, **options)
        check_operand("bias", bias, (layer.out_features,), blocks)
        layer.weight.copy_(blocks)
        if layer.bias is not None and bias is not None:
            layer.bias.copy_(bias)
        if layer.gain is not None:
            layer.gain.copy_(reference.to_dense(blocks, layout).norm(dim=1))
        return layer

    @classmethod
    def from_dense(
        cls, weight: Tensor, block_size: int, bias: Tensor | None = None, *, layout: Any = None, **options: Any
    ) -> Self:
        """A layer with a copy of a dense weight's blocks.

        Args:
            weight: `[out, in]`, in whole blocks.
            block_size: 8, 16, 32, 64 or 128.
            bias: `[out]`. Without it, the layer has none.
            layout: Which blocks to take; by default, all that are not zero.
            **options: The layer's `feature_dim`, `gate` and `weight_norm`.
        """
        check_float("weight", weight)
        check_choice("block_size", block_size, BLOCK_SIZES)
        if weight.dim() != 2 or weight.shape[0] % block_size or weight.shape[1] % block_size:
            raise ValueError(f"weight must be a matrix of whole blocks of {block_size}, got {tuple(weight.shape)}")
        used = weight.unflatten(1, (-1, block_size)).unflatten(0, (-1, block_size)).ne(0).any((1, 3))
        layout = BlockLayout(used if layout is None else layout)
        if layout.shape != used.shape:
            raise ValueError(f"layout must have shape {tuple(used.shape)} for this weight, got {layout.shape}")
        return cls._from_blocks(reference.to_blocks(weight, layout), layout, bias, **options)

    @classmethod
    def from_bsr(cls, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Self:
        """A layer with a copy of a matrix in torch's `sparse_bsr` layout. `bias` and `options` are `from_dense`'s."""
        if weight.layout != torch.sparse_bsr or weight.dim() != 2 or len(set(weight.values().shape[1:])) != 1:
            raise ValueError(f"weight must be a sparse_bsr matrix of square blocks, got {weight.layout} {weight.shape}")
        height, width = (size // weight.values().shape[-1] for size in weight.shape)
        cells = torch.repeat_interleave(weight.crow_indices().diff().long()) * width + weight.col_indices()
        layout = BlockLayout(torch.bincount(cells, minlength=height * width).view(height, width))
        return cls._from_blocks(weight.values()[cells.argsort()], layout, bias, **options)

    @torch.no_grad()
    def to_bsr(self) -> Tensor:
        """A copy of what `to_dense` gives, in torch's `sparse_bsr` layout."""
        layout, values = self.layouts["layout"], gated_blocks(self._normalized(), self.gate).clone()
        row, column = layout.coordinates(values.device)
        starts = torch.searchsorted(row, torch.arange(layout.grid[0] + 1, device=values.device))
        shape = self.out_features, self.in_features
        return torch.sparse_bsr_tensor(starts, column.clone(), values, shape, check_invariants=False)
