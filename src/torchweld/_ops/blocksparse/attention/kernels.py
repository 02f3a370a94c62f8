"""Tiles and launches the block-sparse attention kernels."""

from typing import Any

import torch
from torch import Tensor

from torchweld._core.attention_kernels import (
    slab_width,
    strided,
)
from torchweld._core.launch import Kernel, cdiv, dense
from torchweld._core.precision import dot_precision
from torchweld._core.random import dropout_levels
from torchweld._ops.blocksparse.attention import tiling
from torchweld._ops.blocksparse.attention.flash_kernels import (
    block_sparse_attention_backward_key_value_kernel,
    by_queries_kernel,
)
from torchweld._ops.blocksparse.attention.list_kernels import (
    PADDING,
    list_blocks_kernel,
)


def _launch(kernel: Kernel, role: str, own: tuple[Any, ...], *shared: Any) -> None:
    query, key, value, layout, masks, key_lengths, seed, block, scale, is_causal, p = shared
    (samples, heads, queries, size), (key_heads, keys) = query.shape, key.shape[1:3]
    width = slab_width(size, query.itemsize)
    tile = tiling.tile(block, width, query.itemsize, role)
    walked, walked_heads, sign = (layout.mT, key_heads, -1) if role == "keys" else (layout, heads, 1)
    layouts, own_blocks, other_blocks = walked.shape
    lists = layout.new_empty(layouts * own_blocks, other_blocks + 1 + PADDING.value, dtype=torch.int32)
    list_blocks_kernel(
        len(lists),
        lists,
        walked,
        *walked.stride(),
        own_blocks,
        other_blocks,
        sign * is_causal,
        BACKWARD=role != "forward",
    )
    if masks is not None:
        places = (layout.flatten().cumsum(0, dtype=torch.int32) - 1).clamp_(0, len(masks) - 1)
        masks = (masks.contiguous(), places) if len(masks) else None
    ragged = bool(queries % block or keys % block or tile.step > block or key_lengths is not None)
    kernel(
        samples * walked_heads * own_blocks * (block // tile.own) * cdiv(size, width), *own, strided(query),
        strided(key), strided(value), lists, masks, dense(key_lengths), seed, *dropout_levels(p), scale, queries,
        keys, CAUSAL=is_causal, RAGGED=ragged, HEADS=heads, LAYOUTS=layouts, GROUP=heads // key_heads, SIZE=size,
        PRECISION=dot_precision(), BLOCK=block, OWN=tile.own, STEP=tile.step, WIDTH=width, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip


def block_attention_forward(outputs: tuple[Tensor, Tensor, Tensor | None], *shared: Any) -> None:
    _launch(by_queries_kernel, "forward", (*outputs[1:], strided(outputs[0]), None, None, None), *shared)


def block_attention_backward(
    outputs: tuple[Tensor, Tensor, Tensor],
    grad_out: Tensor,
    out: Tensor,
    lses: Tensor,
    inverse_sums: Tensor | None,
    *shared: Any,
) -> None:
    grad_query, grad_key, grad_value = map(strided, outputs)
    normalizers, do = (dense(lses), dense(inverse_sums)), strided(grad_out)
    deltas = lses.new_empty(lses.shape)
    _launch(by_queries_kernel, "queries", (*normalizers, strided(out), do, grad_query, deltas), *shared)
    _launch(
        block_sparse_attention_backward_key_value_kernel,
        "keys",
        (*normalizers, do, grad_key, grad_value, deltas),
        *shared,
    )
