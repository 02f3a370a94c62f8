"""Taking rows: checks and functions."""

from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float, check_integers
from torchweld._ops.dense.take_rows import autograd, reference


def take_rows(source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    """`source[index]`, with a row of zeros for an index of -1.

    Args:
        source: `[source rows, width]`.
        index: `[rows]`. It names no row twice.
        inverse: `[source rows]`: where each row goes, or -1.
    """
    check_float("source", source)
    if source.dim() != 2:
        raise ValueError(f"source must be a matrix, got shape {tuple(source.shape)}")
    check_integers("index", index, (index.numel(),), source.device)
    check_integers("inverse", inverse, source.shape[:1], source.device)
    return (
        autograd.TakeRows.apply(source, index, inverse) if use_kernels(source) else reference.take_rows(source, index)
    )


def take_rows_into(
    out: Tensor, source: Tensor, index: Tensor, inverse: Tensor | None = None, lost: Tensor | None = None
) -> Tensor:
    """The same into a contiguous `out`, with no checks and no gradient. Rows may span several dimensions.

    Args:
        lost: An int32 flag, which is set if a row that is not taken holds a number other than zero.
    """
    if use_kernels(source):
        autograd.take_rows_into(out, source, index, inverse, lost)
        return out
    source = source.flatten(0, -2)
    if lost is not None and inverse is not None:
        lost |= reference.loses_values(source, inverse)
    return out.copy_(reference.take_rows(source, index).view_as(out))
