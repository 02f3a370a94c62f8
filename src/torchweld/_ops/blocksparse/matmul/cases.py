"""Cases of the block-sparse products and convolutions."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.matmul import api
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.matmul.reference import dense_weight, to_blocks, to_dense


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


def _conv_transpose(input: Tensor, weight: Tensor, layout: BlockLayout) -> Tensor:
    return api.block_sparse_conv_transpose(input, weight, layout, None, 2, 1, 1)


def _plain_conv_transpose(drop: Drop, input: Tensor, weight: Tensor, layout: BlockLayout) -> Tensor:
    return F.conv_transpose1d(input, dense_weight(weight, layout).transpose(0, 1), None, 2, 1, 1)


@functools.cache
def causal_layout(blocks: int) -> BlockLayout:
    return BlockLayout(torch.ones(blocks, blocks, dtype=torch.bool).tril())


def _scores_inputs(make: Maker, batch: int, blocks: int, block: int, size: int) -> Inputs:
    tensors = {name: make(batch, blocks * block, size) for name in ("query", "key")}
    return {**tensors, "layout": causal_layout(blocks), "block_size": block}


def _plain_scores(drop: Drop, query: Tensor, key: Tensor, layout: BlockLayout, block_size: int) -> Tensor:
    return to_blocks(query @ key.mT, layout)


def _matmul_inputs(make: Maker, batch: int, blocks: int, block: int, size: int) -> Inputs:
    layout = causal_layout(blocks)
    matrix = make(batch, layout.blocks, block, block, std=0.1)
    return {"blocks": matrix, "value": make(batch, blocks * block, size), "layout": layout}


def _plain_matmul(drop: Drop, blocks: Tensor, value: Tensor, layout: BlockLayout) -> Tensor:
    return to_dense(blocks, layout) @ value


# Batch, blocks of tokens, block size and head size.
_TOKEN_SHAPES = [(2, 1, 16, 16), (1, 2, 32, 21)]
CASES = [
    # Batch, block rows and columns, block size, and density in percent.
    Case(
        "block_sparse_linear", _layer_inputs, api.block_sparse_linear, _plain_linear,
        [(5, 2, 2, 32, 50), (9, 3, 2, 8, 50)], huge=(40, 128, 128, 32, 5),
    ),
    # Batch, length, block rows and columns, and block size.
    Case(
        "block_sparse_conv", _conv_inputs, _conv, _plain_conv, [(2, 3, 1, 2, 32)], many_rows=30_000,
        huge=(40, 3, 64, 64, 32),
    ),
    Case(
        "block_sparse_conv_transpose", _conv_inputs, _conv_transpose, _plain_conv_transpose, [(2, 3, 1, 2, 32)],
        many_rows=30_000, huge=(40, 3, 64, 64, 32),
    ),
    Case("block_sparse_scores", _scores_inputs, api.block_sparse_scores, _plain_scores, _TOKEN_SHAPES),
    Case("block_sparse_matmul", _matmul_inputs, api.block_sparse_matmul, _plain_matmul, _TOKEN_SHAPES),
]  # fmt: skip
