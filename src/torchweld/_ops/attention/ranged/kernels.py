"""Tiles and launches the kernels of ranged attention."""

import functools
from typing import Any

from torch import Tensor

from torchweld._core.attention_kernels import slab_width, strided
from torchweld._core.cards import card_of
from torchweld._core.launch import Kernel, cdiv, register_limit
from torchweld._core.precision import dot_precision
from torchweld._ops.attention.ranged.flash_kernels import (
    ranged_attention_backward_key_value_kernel,
    ranged_attention_backward_query_kernel,
    ranged_attention_forward_kernel,
)
from torchweld._ops.attention.ranged.tiles import RECORD_WORDS
from torchweld._ops.attention.varlen.reference import noise_levels

# For each widest head in 16 bits: queries, keys, warps, stages and registers.
_TILES = {
    ranged_attention_forward_kernel: {64: (64, 64, 4, 3, 168), 128: (64, 64, 4, 2, 255)},
    ranged_attention_backward_query_kernel: {64: (64, 32, 4, 3, 168), 128: (64, 64, 4, 2, 255)},
    ranged_attention_backward_key_value_kernel: {64: (32, 64, 4, 3, 168), 128: (32, 64, 4, 3, 255)},
}
# On sm_90, two warpgroups that share each tile of a wide head are faster.
_SM_90_TILES = {
    ranged_attention_backward_query_kernel: {128: (128, 64, 8, 3, 255)},
    ranged_attention_backward_key_value_kernel: {128: (64, 128, 8, 3, 255)},
}


@functools.cache
def _tiling(kernel: Kernel, size: int, itemsize: int, capability: int) -> dict[str, int]:
    """A smaller card may get fewer stages."""
    block = slab_width(size, itemsize)
    if size > 128 or itemsize == 4:
        return {"QUERIES": 32, "KEYS": 32, "BLOCK": block, "num_warps": 4, "num_stages": 1}
    tiles = _TILES[kernel] | (_SM_90_TILES.get(kernel, {}) if capability == 90 else {})
    queries, keys, warps, stages, registers = tiles[max(block, 64)]
    options = {"num_warps": warps, "num_stages": stages, **register_limit(registers)}
    return {"QUERIES": queries, "KEYS": keys, "BLOCK": block, **options}


class _Problem:
    """What the three kernels share."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, *options: Any) -> None:
        seed, scale, p, cap = options
        (self.tokens, self.heads, self.size), self.key_heads, self.itemsize = query.shape, key.shape[1], query.itemsize
        self.arguments = (
            strided(query), strided(key), strided(value), ranges.contiguous(), seed, *noise_levels(p), scale,
            cap or None, self.tokens,
        )  # fmt: skip
        sizes = {"HEADS": self.heads, "GROUP": self.heads // self.key_heads, "SIZE": self.size}
        self.constants = {"PRECISION": dot_precision() if self.itemsize == 4 else "ieee", **sizes}

    def launch(self, kernel: Kernel, *own: Any) -> None:
        tiling = _tiling(kernel, self.size, self.itemsize, card_of(own[0].device).capability)
        if kernel is ranged_attention_backward_key_value_kernel:
            tiles = cdiv(self.tokens, tiling["KEYS"]) * self.key_heads
        else:
            tiles = cdiv(self.tokens, tiling["QUERIES"]) * self.heads
        kernel(tiles * cdiv(self.size, tiling["BLOCK"]), *own, *self.arguments, **self.constants, **tiling)


def ranged_attention_forward(outputs: tuple[Tensor, Tensor], *shared: Any) -> None:
    _Problem(*shared).launch(ranged_attention_forward_kernel, outputs[1], strided(outputs[0]))


def ranged_attention_backward(
    grads: tuple[Any, ...], grad_out: Tensor, out: Tensor, statistics: Tensor, *arguments: Any
) -> None:
    *shared, together = arguments
    grad_query, grad_key, grad_value = map(strided, grads[0].unbind(1) if together else grads)
    problem, do = _Problem(*shared), strided(grad_out)
    records = statistics.new_empty(size=(*statistics.shape[1:], RECORD_WORDS))
    problem.launch(
        ranged_attention_backward_query_kernel, statistics.contiguous(), records, grad_query, do, strided(out)
    )
    problem.launch(ranged_attention_backward_key_value_kernel, records, grad_key, grad_value, do)
