"""Plots the time of forward and backward against density for each block size, beside the dense op.

Usage: python examples/block_density.py [PICTURE]. It needs a GPU and matplotlib.
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from triton.testing import do_bench

from torchweld import CapturedStep, functional, nn

PERCENTS = (2, 5, 10, 20, 35, 50, 100)
SIDE = 8192
PLACE = {"device": "cuda", "dtype": torch.bfloat16}


def microseconds(call: Callable[[], Tensor], *leaves: Tensor) -> float:
    upstream = torch.randn_like(call())

    @CapturedStep  # At low density, the host would take longer than the kernels.
    def step() -> None:
        torch.autograd.grad(call(), leaves, upstream)

    for _ in range(3):
        step()
    return 1000 * do_bench(step, rep=30, return_mode="median")


def linear(layout: Tensor | None, block: int) -> float:
    input = torch.randn(4096, SIDE, requires_grad=True, **PLACE)
    if layout is None:
        layer = torch.nn.Linear(SIDE, SIDE, bias=False, **PLACE)
    else:
        layer = nn.BlockSparseLinear(layout, block, bias=False, **PLACE)
    return microseconds(lambda: layer(input), input, layer.weight)


def attention(layout: Tensor | None, block: int) -> float:
    heads = [torch.randn(2, 16, SIDE, 64, requires_grad=True, **PLACE) for _ in range(3)]
    if layout is None:
        return microseconds(lambda: F.scaled_dot_product_attention(*heads), *heads)
    on_device = layout.to(heads[0].device)
    return microseconds(lambda: functional.block_sparse_attention(*heads, on_device, block_size=block), *heads)


if __name__ == "__main__":
    torch.manual_seed(0)
    figure = Figure((11, 4.5), layout="constrained")
    figure.suptitle(f"Forward and backward in bf16 on random layouts, {torch.cuda.get_device_name()}")
    panels = [
        ("Linear, 4096 x 8192 x 8192", linear, (8, 16, 32, 64, 128)),
        ("Attention, 2 x 16 x 8192 x 64", attention, (16, 32, 64, 128)),
    ]
    for axes, (title, measure, blocks) in zip(figure.subplots(1, 2), panels, strict=True):
        axes.axhline(dense := measure(None, 0), color="black", linestyle="--", label="dense")
        print(f"{title}: dense {dense:.0f} µs; at {PERCENTS} percent:")
        for block in blocks:
            times = [measure(torch.rand(SIDE // block, SIDE // block) * 100 < percent, block) for percent in PERCENTS]
            axes.loglog(PERCENTS, times, "o-", color=f"C{block.bit_length() - 4}", label=f"blocks of {block}")
            print(f"  blocks of {block:3}:", *(f"{time:7.0f}" for time in times))
        axes.set(title=title, xlabel="density, %", ylabel="µs")
        axes.set_xticks(PERCENTS, map(str, PERCENTS))
        axes.legend(loc="lower right")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "block_density.svg")
