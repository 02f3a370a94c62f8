"""Cases of block-sparse attention."""

import torch
from torch import Tensor

from torchweld._core.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.attention import api
from torchweld._ops.blocksparse.matmul.cases import random_layout


def attention_inputs(make: Maker, batch: int, heads: int, tokens: int, size: int, block: int, percent: float) -> Inputs:
    blocks = -(-tokens // block)
    layout = random_layout(blocks, blocks, percent=percent) | torch.eye(blocks, dtype=torch.bool)
    tensors = {name: make(batch, heads, tokens, size) for name in ("query", "key", "value")}
    return {**tensors, "layout": layout.to(make.device)}


def attention_case(block: int, is_causal: bool) -> Case:
    def ours(query: Tensor, key: Tensor, value: Tensor, layout: Tensor) -> Tensor:
        return api.block_sparse_attention(query, key, value, layout, block_size=block, is_causal=is_causal)

    def plain(drop: Drop, query: Tensor, key: Tensor, value: Tensor, layout: Tensor) -> Tensor:
        owner = torch.arange(query.shape[2], device=query.device) // block
        visible = layout[owner][:, owner]
        scores = query @ key.mT * query.shape[3] ** -0.5
        return scores.masked_fill(~(visible.tril() if is_causal else visible), -torch.inf).softmax(-1) @ value

    return Case("block_sparse_attention", attention_inputs, ours, plain, [(1, 1, 24, 16, block, 100)])


CASES = [attention_case(32, is_causal=True)]
