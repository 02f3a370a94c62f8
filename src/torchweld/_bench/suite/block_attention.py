"""Benchmarks of block-sparse attention, and its peers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._core.case import Maker
from torchweld._ops.blocksparse.attention.cases import attention_case, attention_inputs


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
        OURS: forward_and_backward(attention_case(block, False).ours, inputs),
        "dense": forward_and_backward(F.scaled_dot_product_attention, heads),
    }
    torch.compiler.reset()
    runs["flex"] = forward_and_backward(_flex(inputs["layout"], block), heads)
    return runs


def _check(device: torch.device, block: int) -> None:
    check_case(attention_case(block, False), attention_inputs(Maker(device, torch.bfloat16), 1, 2, 8192, 64, block, 10))


BENCHMARKS = [
    Benchmark(
        f"bsattn-{block}",
        f"2 x 16 x 8192 x 64; 10% random blocks of {block}, and the diagonal",
        functools.partial(_check, block=block),
        functools.partial(_contenders, block=block),
    )
    for block in (128, 32)
]
