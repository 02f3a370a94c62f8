"""Block-sparse attention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._bench.cases.block_linear import random_layout


def attention_inputs(make: Maker, batch: int, heads: int, tokens: int, size: int, block: int, percent: float) -> Inputs:
    blocks = -(-tokens // block)
    layout = random_layout(blocks, blocks, percent=percent) | torch.eye(blocks, dtype=torch.bool)
    tensors = {name: make(batch, heads, tokens, size) for name in ("query", "key", "value")}
    return {**tensors, "layout": layout.to(make.device)}


def _case(block: int, is_causal: bool) -> Case:
    def ours(query: Tensor, key: Tensor, value: Tensor, layout: Tensor) -> Tensor:
        return functional.block_sparse_attention(query, key, value, layout, block_size=block, is_causal=is_causal)

    def plain(drop: Drop, query: Tensor, key: Tensor, value: Tensor, layout: Tensor) -> Tensor:
        owner = torch.arange(query.shape[2], device=query.device) // block
        visible = layout[owner][:, owner]
        scores = query @ key.mT * query.shape[3] ** -0.5
        return scores.masked_fill(~(visible.tril() if is_causal else visible), -torch.inf).softmax(-1) @ value

    return Case("block_sparse_attention", attention_inputs, ours, plain, [(1, 1, 24, 16, block, 100)])


CASES = [_case(32, is_causal=True)]


def _flex(layout: Tensor, block: int) -> Callable[..., Any]:
    """FlexAttention with every block marked full, and under 128 with the tiles that it needs to be fast."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    flags = layout[None, None].int()
    counts, indices = flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()
    mask = BlockMask.from_kv_blocks(torch.zeros_like(counts), indices.clone(), counts, indices, block)
    sides = "BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"
    options: Any = dict.fromkeys(sides, block) if block < 128 else None
    mode = "max-autotune-no-cudagraphs" if block < 128 else None
    return functools.partial(
        torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=mask, kernel_options=options
    )


def _contenders(device: torch.device, block: int) -> dict[str, Run]:
    """For 2 samples of 16 heads of 8,192 tokens of 64."""
    inputs = attention_inputs(Maker(device, torch.bfloat16), 2, 16, 8192, 64, block, 10)
    heads = {name: inputs[name] for name in ("query", "key", "value")}
    runs = {
        OURS: forward_and_backward(_case(block, False).ours, inputs),
        "dense": forward_and_backward(F.scaled_dot_product_attention, heads),
    }
    torch.compiler.reset()
    runs["flex"] = forward_and_backward(_flex(inputs["layout"], block), heads)
    return runs


def _check(device: torch.device, block: int) -> None:
    check_case(_case(block, False), attention_inputs(Maker(device, torch.bfloat16), 1, 2, 8192, 64, block, 10))


BENCHMARKS = [
    Benchmark(
        f"bsattn-{block}",
        f"2 x 16 x 8192 x 64; 10% random blocks of {block}, and the diagonal",
        functools.partial(_check, block=block),
        functools.partial(_contenders, block=block),
    )
    for block in (128, 32)
]
