"""The kernel that gathers attention's gradients for one packed matrix product."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import decode_counts, sum_partials
from torchweld._core.launch import Kernel, cdiv, encode_counts
from torchweld._core.tiling import tiling


@Kernel
def project_heads_backward_pack_kernel(
    packed: tl.tensor,
    partials: tl.tensor,
    parts: tl.tensor,
    strides: tl.tensor,
    rows: tl.int64,
    inner: tl.int64,
    SIZE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the gradients of query, key and value side by side, and sums the bias's gradient in the same pass.

    `strides` holds each part's outer, inner and head strides, in units of `ALIGNMENT` elements.
    """
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    band = (tl.program_id(0) // len(parts) // blocks).to(tl.int64)
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) // len(parts) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    for part in tl.static_range(len(parts)):
        if tl.program_id(0) % len(parts) == part:
            outer_stride, inner_stride, head_stride = decode_counts(strides[part])
            token = (row // inner * outer_stride + row % inner * inner_stride) * ALIGNMENT
            feature = column // SIZE * (head_stride.to(tl.int64) * ALIGNMENT) + column % SIZE
            values = tl.load(parts[part] + token + feature, mask=mask, other=0.0)
            tl.store(packed + (row * len(parts) + part) * WIDTH + column, values, mask=mask)
            if partials is not None:
                sums = tl.sum(values.to(tl.float32), 0)[None, :]
                tl.store(partials + (band * len(parts) + part) * WIDTH + column, sums, mask=column < WIDTH)


def pack_heads(outputs: tuple[Tensor, Tensor | None], parts: Sequence[Tensor], _bias_dtype: torch.dtype | None) -> None:
    packed, grad_bias = outputs
    outer, inner, heads, size = parts[0].shape
    alignment = 8 if size % 8 == 0 else 1
    parts = tuple(
        part if _is_aligned(part, alignment) else part.clone(memory_format=torch.contiguous_format) for part in parts
    )
    tile = {**tiling(heads * size, 64, 8192), "num_warps": 8}
    bands = cdiv(outer * inner, tile["ROWS"])
    partials = None if grad_bias is None else packed.new_empty(1, bands, len(grad_bias), dtype=torch.float32)
    strides = tuple(encode_counts(*(stride // alignment for stride in part.stride()[:3])) for part in parts)
    programs = bands * cdiv(heads * size, tile["BLOCK"]) * len(parts)
    arguments = packed, partials, parts, strides, outer * inner, inner
    project_heads_backward_pack_kernel(programs, *arguments, SIZE=size, ALIGNMENT=alignment, **tile)
    if partials is not None and grad_bias is not None:
        sum_partials("project_heads", partials, grad_bias)


def _is_aligned(part: Tensor, alignment: int) -> bool:
    *strides, last = part.stride()
    return last == 1 and all(stride % alignment == 0 for stride in strides)
