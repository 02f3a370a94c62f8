"""Cases of the softmax and the weight normalisation of a sparse matrix."""

import functools

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.matmul.cases import causal_layout
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.matmul.reference import to_blocks, to_dense
from torchweld._ops.blocksparse.rows import api


def _softmax_inputs(make: Maker, batch: int, blocks: int, block: int) -> Inputs:
    layout = causal_layout(blocks)
    return {"blocks": make(batch, layout.blocks, block, block, std=4.0), "layout": layout}


def _plain_softmax(drop: Drop, blocks: Tensor, layout: BlockLayout) -> Tensor:
    scores = to_dense(blocks * 0.3, layout)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=blocks.device).triu(1)
    return to_blocks(scores.masked_fill(future, -torch.inf).softmax(-1), layout)


def _norm_inputs(make: Maker, rows: int, columns: int, block: int) -> Inputs:
    """Block row `i` stores `1 + i % columns` blocks. For no rows there is one, which stores none."""
    stored = (torch.arange(max(rows, 1))[:, None] % columns >= torch.arange(columns)) & (rows > 0)
    layout = BlockLayout(stored)
    gain = make(len(stored) * block, mean=1.0, std=0.2)
    return {"weight": make(layout.blocks, block, block), "layout": layout, "gain": gain}


def _plain_norm(drop: Drop, weight: Tensor, layout: BlockLayout, gain: Tensor) -> Tensor:
    matrix = to_dense(weight, layout)
    return to_blocks(matrix / matrix.norm(dim=1, keepdim=True).clamp(min=1e-6) * gain[:, None], layout)


_softmax = functools.partial(api.block_sparse_softmax, scale=0.3, is_causal=True)
CASES = [
    # Batch, blocks of tokens and block size.
    Case("block_sparse_softmax", _softmax_inputs, _softmax, _plain_softmax, [(2, 1, 16), (1, 3, 8)], huge=(40, 3, 64)),
    # Block rows, block columns and block size.
    Case(
        "block_sparse_weight_norm", _norm_inputs, api.block_sparse_weight_norm, _plain_norm, [(2, 2, 8), (3, 3, 32)],
        huge=(40, 3, 128), batched=False,
    ),
]  # fmt: skip
