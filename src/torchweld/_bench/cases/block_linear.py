"""The block-sparse linear layer and convolution."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import functional
from torchweld._bench.accuracy import check_case
from torchweld._bench.benchmark import OURS, Benchmark, Run, forward_and_backward
from torchweld._bench.case import Case, Drop, Inputs, Maker
from torchweld._ops.blocksparse.matmul.reference import dense_weight
from torchweld.blocksparse import BlockLayout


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
    return functional.block_sparse_conv(input, weight, layout, None, 2, 1)


def _plain_conv(drop: Drop, input: Tensor, weight: Tensor, layout: BlockLayout) -> Tensor:
    return F.conv1d(input, dense_weight(weight, layout), None, 2, 1)


# Batch, block rows and columns, block size, and density in percent.
_LINEAR = Case(
    "block_sparse_linear", _layer_inputs, functional.block_sparse_linear, _plain_linear,
    [(5, 2, 2, 32, 50), (9, 3, 2, 8, 50)], rowwise=True,
)  # fmt: skip
CASES = [_LINEAR, Case("block_sparse_conv", _conv_inputs, _conv, _plain_conv, [(2, 3, 1, 2, 32)], many_rows=30_000)]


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
