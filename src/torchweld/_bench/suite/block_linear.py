"""Benchmarks of the block-sparse linear layer, and its peers."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.cases import CASES
from torchweld._core.case import Maker
from torchweld._ops.blocksparse.matmul.cases import linear_inputs
from torchweld._ops.blocksparse.matmul.reference import dense_weight

_LINEAR = CASES["block_sparse_linear"]


def _contenders(device: torch.device, block: int, backward: bool) -> dict[str, Run]:
    """For 4,096 rows through a layer of 8,192 by 8,192."""
    inputs = linear_inputs(Maker(device, torch.bfloat16), 4096, 8192 // block, 8192 // block, block, 10)
    matrix = dense_weight(inputs["weight"].detach(), inputs["layout"]).contiguous()
    # Zeros draw less power, so cuBLAS may be faster on the same matrix than on a layer that really is dense.
    peers = {"dense": matrix, "unmasked": 0.1 * torch.randn_like(matrix)}
    if backward:
        return {OURS: forward_and_backward(_LINEAR.ours, inputs)} | {
            name: forward_and_backward(F.linear, {"input": inputs["input"], "weight": weight.requires_grad_()})
            for name, weight in peers.items()
        }
    input = inputs["input"].detach()
    runs: dict[str, Run] = {OURS: lambda: _LINEAR.ours(**inputs)}
    runs |= {name: functools.partial(F.linear, input, weight) for name, weight in peers.items()}
    runs["torch-bsr"] = functools.partial(F.linear, input, matrix.to_sparse_bsr(block))
    return runs


def _check(block: int) -> Callable[[torch.device], object]:
    """At full size, since a smaller batch would take other tiles."""
    shape = 4096, 8192 // block, 8192 // block, block, 10
    return lambda device: check_case(_LINEAR, linear_inputs(Maker(device, torch.bfloat16), *shape))


BENCHMARKS = [
    Benchmark(
        name,
        f"{'forward and both gradients' if backward else 'forward'}, 4096 x 8192 x 8192, 10% random blocks of {block}",
        _check(block),
        functools.partial(_contenders, block=block, backward=backward),
    )
    for name, block, backward in (("bsmm-32", 32, False), ("bsmm-128", 128, False), ("bsmm-train", 64, True))
]
