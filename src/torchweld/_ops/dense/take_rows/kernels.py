"""The kernel that takes rows."""

import triton.language as tl
from torch import Tensor

from torchweld._core.kernels import row_offset
from torchweld._core.launch import Kernel, as_rows, cdiv, dense
from torchweld._core.tiling import tiling


@Kernel.named(lambda lost: "take_rows_forward_kernel" if lost is None else "take_rows_backward_kernel")
def take_rows_kernel(
    out: tl.tensor,
    source: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    inverse: tl.tensor,
    lost: tl.tensor,
    rows: tl.int64,
    source_rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gathers rows, with zeros for an index of -1. Scattering is done as a gather too, so it needs no fill first."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    picked = tl.load(index + row, mask=row < rows, other=-1).to(tl.int64)
    found = (picked >= 0) & (picked < source_rows) & (column < WIDTH)
    values = tl.load(source + row_offset(picked, stride, WIDTH) + column, mask=found, other=0.0)
    tl.store(out + row * WIDTH + column, values, mask=(row < rows) & (column < WIDTH))
    if lost is not None:
        is_left = tl.load(inverse + row, mask=row < source_rows, other=0) < 0
        left = tl.load(source + row_offset(row, stride, WIDTH) + column, mask=is_left & (column < WIDTH), other=0.0)
        # NaN does not count: it is what a masked zero becomes when a loss scale overflows.
        if tl.max((tl.abs(left.to(tl.float32)) > 0).to(tl.int32)) > 0:
            tl.store(lost, 1)


def take_rows_into(
    _: None, out: Tensor, source: Tensor, index: Tensor, inverse: Tensor | None, lost: Tensor | None
) -> None:
    if (width := out.shape[-1]) == 0:
        return
    rows, source_rows = out.numel() // width, source.numel() // width
    tile = tiling(width, 1024, 4096)
    programs = cdiv(rows if lost is None else max(rows, source_rows), tile["ROWS"]) * cdiv(width, tile["BLOCK"])
    take_rows_kernel(
        programs, out, *as_rows(source, width), index.contiguous(), dense(inverse), lost, rows, source_rows, **tile
    )
