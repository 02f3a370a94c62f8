"""Cases of the block-sparse products and convolutions."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.matmul import api
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.matmul.reference import dense_weight


def random_layout(*shape: int, percent: float) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(3)) * 100 < percent


@functools.cache
def _layout(rows: int, columns: int, percent: float) -> BlockLayout:
    return BlockLayout(random_layout(rows, columns, percent=percent))


def linear_inputs(make: Maker, batch: int, rows: int, columns: int, block: int, percent: float) -> Inputs:
    layout = _layout(rows, columns, percent)
    return {
        "input": make(batch, columns * block),
        "weight": make(layout.blocks, block, block, std=0.1),
        "layout": layout,
    }


def _layer_inputs(make: Maker, batch: int, rows: int, columns: int, block: int, percent: int) -> Inputs:
    return linear_inputs(make, batch, rows, columns, block, percent) | {"bias": make(rows * block)}


def _plain_linear(drop: Drop, input: Tensor, weight: Tensor, layout: BlockLayout, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, dense_weight(weight, layout), bias)


def _conv_inputs(make: Maker, batch: int, length: int, rows: int, columns: int, block: int) -> Inputs:
    layout = _layout(rows, columns, 50)
    weight = make(layout.blocks, 2, block, block, std=0.1)
    return {"input": make(batch, columns * block, length), "weight": weight, "layout": layout}


def _conv(input: Tensor, weight: Tensor, layout: BlockLayout) -> Tensor:
    return api.block_sparse_conv(input, weight, layout, None, 2, 1)


def _plain_conv(drop: Drop, input: Tensor, weight: Tensor, layout: BlockLayout) -> Tensor:
    return F.conv1d(input, dense_weight(weight, layout), None, 2, 1)


# Batch, block rows and columns, block size, and density in percent.
_LINEAR = Case(
    "block_sparse_linear", _layer_inputs, api.block_sparse_linear, _plain_linear,
    [(5, 2, 2, 32, 50), (9, 3, 2, 8, 50)], rowwise=True,
)  # fmt: skip
CASES = [_LINEAR, Case("block_sparse_conv", _conv_inputs, _conv, _plain_conv, [(2, 3, 1, 2, 32)], many_rows=30_000)]
