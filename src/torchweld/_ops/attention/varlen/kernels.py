"""Tiles and launches the attention kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchweld._core.attention_kernels import (
    slab_width,
    strided,
)
from torchweld._core.launch import WITH_ASSERTS, Kernel, cdiv, dense, register_limit
from torchweld._core.precision import dot_precision
from torchweld._ops.attention.varlen.flash_kernels import (
    attention_backward_key_value_kernel,
    attention_backward_query_kernel,
    attention_forward_check_kernel,
    attention_forward_kernel,
)
from torchweld._ops.attention.varlen.reference import noise_levels


@functools.cache
def _tiling(size: int, itemsize: int, kernel: Kernel, plain: bool, drops: bool, is_causal: bool) -> dict[str, int]:
    """`plain` means with no bounds and no mask. Those take registers, as dropout and a causal mask do.

    A smaller card may get fewer stages.
    """
    block = slab_width(size, itemsize)
    if size > 128 or itemsize == 4:
        return {"QUERIES": 32, "KEYS": 32, "BLOCK": block, "num_warps": 4, "num_stages": 1}
    if block > 64:
        return {"QUERIES": 64, "KEYS": 64, "BLOCK": block, "num_warps": 4, "num_stages": 2}
    bare = plain and not drops and size == 64
    queries, keys, stages, is_lean = {
        attention_forward_kernel: (64, 64, 2 if bare else 3, bare),
        attention_backward_query_kernel: (64, 32, 3, plain),
        attention_backward_key_value_kernel: (32, 64, 3, bare and not is_causal),
    }[kernel]
    registers = register_limit(128 if is_lean else 168)  # Four programs at once, or three.
    return {"QUERIES": queries, "KEYS": keys, "BLOCK": block, "num_warps": 4, "num_stages": stages, **registers}


class _Problem:
    """What the three kernels share."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor | None, *rest: Any) -> None:
        key_bounds, visible, seed, _tokens_first, scale, is_causal, dropout_p = rest
        shape, key_shape, self.packed = query.shape, key.shape, query_bounds is not None
        self.heads, self.key_heads, self.size, self.itemsize = shape[1], key_shape[1], shape[-1], query.itemsize
        if query_bounds is None:
            self.sequences, self.tokens, self.key_tokens = shape[0], shape[2], key_shape[2]
        else:
            self.sequences, self.tokens, self.key_tokens = len(query_bounds) - 1, shape[0], key_shape[0]
        self.form = not self.packed and visible is None, seed is not None, is_causal
        self.arguments = (
            strided(query), strided(key), strided(value), dense(query_bounds), dense(key_bounds),
            None if visible is None else (*strided(visible.view(torch.int8)), self.key_tokens),
            seed, *noise_levels(dropout_p), scale, self.sequences, self.tokens, self.key_tokens,
            self.tokens * (1 if self.packed else self.sequences),
        )  # fmt: skip
        precision = dot_precision() if self.itemsize == 4 else "ieee"
        sizes = {"HEADS": self.heads, "GROUP": self.heads // self.key_heads, "SIZE": self.size}
        self.constants = {"CAUSAL": is_causal, "PRECISION": precision, **sizes}

    def launch(self, kernel: Kernel, *own: Any) -> None:
        tiling = _tiling(self.size, self.itemsize, kernel, *self.form)
        if kernel is attention_backward_key_value_kernel:
            heads, tokens, tile = self.key_heads, self.key_tokens, tiling["KEYS"]
        else:
            heads, tokens, tile = self.heads, self.tokens, tiling["QUERIES"]
        tiles = tokens // tile + self.sequences + 1 if self.packed and tokens else cdiv(tokens, tile) * self.sequences
        kernel(tiles * heads * cdiv(self.size, tiling["BLOCK"]), *own, *self.arguments, **self.constants, **tiling)


def attention_forward(outputs: tuple[Tensor, Tensor], *shared: Any) -> None:
    query, key, _, query_bounds, key_bounds, *_ = shared
    for bounds, tokens in () if query_bounds is None else ((query_bounds, len(query)), (key_bounds, len(key))):
        attention_forward_check_kernel(
            cdiv(len(bounds), 1024), bounds.contiguous(), len(bounds) - 1, tokens, **WITH_ASSERTS
        )
    _Problem(*shared).launch(attention_forward_kernel, outputs[1], strided(outputs[0]))


def attention_backward(
    grads: tuple[Any, ...], grad_out: Tensor, out: Tensor, statistics: Tensor, *arguments: Any
) -> None:
    *shared, together = arguments
    grad_query, grad_key, grad_value = map(strided, grads[0].unbind() if together else grads)
    problem, do = _Problem(*shared), strided(grad_out)
    records = statistics.new_empty(size=(*statistics.shape[1:], 4))
    problem.launch(attention_backward_query_kernel, statistics.contiguous(), records, grad_query, do, strided(out))
    problem.launch(attention_backward_key_value_kernel, records, grad_key, grad_value, do)
