"""Benchmarks of attention and its parts, and their peers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward, op_benchmark
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker
from torchweld._ops.attention.varlen.cases import packed_case, packed_inputs


def _torch_flash(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.ops.aten._flash_attention_forward(
        query, key, value, cu_seqlens, cu_seqlens, 512, 512, 0.1, False, False
    )[0]


def _packed_contenders(device: torch.device) -> dict[str, Run]:
    make, lengths = Maker(device, torch.bfloat16), torch.arange(8, 513, 8, device=device)
    inputs = packed_inputs(make, int(lengths.sum()), 1, 16, 16, 64) | {
        "cu_seqlens": F.pad(lengths.cumsum(0), (1, 0)).int()
    }
    padded = {name: make(len(lengths), 16, 512, 64) for name in ("query", "key", "value")}
    visible = (torch.arange(512, device=device) < lengths[:, None])[:, None, None]
    return {
        OURS: forward_and_backward(_BERT_ATTENTION.ours, inputs),
        "torch-flash": forward_and_backward(_torch_flash, inputs),
        "padded": forward_and_backward(
            F.scaled_dot_product_attention, padded | {"attn_mask": visible, "dropout_p": 0.1}
        ),
    }


_BERT_ATTENTION = packed_case("varlen_attention", is_causal=False, p=0.1)
BENCHMARKS = [
    op_benchmark(
        "softmax",
        "scaled and masked softmax, 16 x 16 x 1024 x 1024",
        CASES["masked_softmax"],
        (16, 16, 1024, 1024),
        {},
        bytes=10 * 2**28,
    ),
    op_benchmark(
        "rotary", "rotary embedding, 8 x 2048 x 32 x 128", CASES["rotary"], (8, 2048, 32, 128), {}, bytes=8 * 2**26
    ),
    Benchmark(
        "varlen-attention",
        "64 packed sequences of 8 to 512 tokens, 16 heads of 64, dropout 0.1",
        lambda device: check_case(_BERT_ATTENTION, packed_inputs(Maker(device, torch.bfloat16), 1024, 4, 16, 16, 64)),
        _packed_contenders,
    ),
]
