"""Benchmarks of attention and its parts, and their peers."""

import math
import statistics

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward, op_benchmark
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker
from torchweld._ops.attention.ranged.cases import document_ranges, ranged_case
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


def _ranged_benchmark(
    name: str, work: str, lengths: list[int], heads: tuple[int, int, int], is_causal: bool, p: float
) -> Benchmark:
    """`heads` are the query's, the key's, and their size."""
    case, tokens, longest = ranged_case(name, is_causal, p), sum(lengths), max(lengths)

    def flash(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        attend = torch.ops.aten._flash_attention_forward
        return attend(query, key, value, cu_seqlens, cu_seqlens, longest, longest, p, is_causal, False)[0]

    def contenders(device: torch.device) -> dict[str, Run]:
        make, ends = Maker(device, torch.bfloat16), torch.tensor(lengths, device=device).cumsum(0)
        inputs = case.inputs(make, tokens, 1, *heads) | {"ranges": document_ranges(ends, tokens, is_causal)}
        packed = packed_inputs(make, tokens, 1, *heads) | {"cu_seqlens": F.pad(ends, (1, 0)).int()}
        return {OURS: forward_and_backward(case.ours, inputs), "torch-flash": forward_and_backward(flash, packed)}

    def check(device: torch.device) -> object:
        return check_case(case, case.inputs(Maker(device, torch.bfloat16), 1024, 4, *heads))

    return Benchmark(name, work, check, contenders)


def _uneven(sequences: int, median: int) -> list[int]:
    """The quantiles of the lengths that the fine-tuning steps draw, long and short ones in turn."""
    normal = statistics.NormalDist(sigma=0.6)
    lengths = [int(median * math.exp(normal.inv_cdf((index + 0.5) / sequences))) for index in range(sequences)]
    return [length for pair in zip(lengths[::2], lengths[::-2], strict=True) for length in pair]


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
    _ranged_benchmark(
        "ranged-short",
        "32 packed sequences of median 64, 12 heads of 64, dropout 0.1",
        _uneven(32, 64),
        (12, 12, 64),
        False,
        0.1,
    ),
    _ranged_benchmark(
        "ranged-causal",
        "4 packed sequences of median 320, causal, 32 heads over 8 of 64",
        _uneven(4, 320),
        (32, 8, 64),
        True,
        0.0,
    ),
    _ranged_benchmark(
        "ranged-long", "2 packed sequences of 4096, causal, 32 heads over 8 of 128", [4096] * 2, (32, 8, 128), True, 0.0
    ),
]
