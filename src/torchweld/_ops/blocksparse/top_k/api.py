"""Top-k softmax, rectified top-k and sparse ReLU: checks and functions."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_broadcasts, check_float
from torchweld._ops.blocksparse.top_k import reference
from torchweld._ops.blocksparse.top_k.autograd import KeepLargest

_WIDEST = 32768  # A program holds a whole row.


def _keep(input: Tensor, mode: str, k: int, factor: float, mask: Tensor | None = None) -> Tensor:
    check_float("input", input)
    if input.dim() == 0 or not 1 <= input.shape[-1] <= _WIDEST:
        raise ValueError(f"input must end in 1 to {_WIDEST} values, got shape {tuple(input.shape)}")
    if not 1 <= k <= input.shape[-1]:
        raise ValueError(f"k must be between 1 and the last dimension's {input.shape[-1]}, got {k}")
    if mask is not None:
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be boolean (True hides), got {mask.dtype}")
        check_broadcasts("mask", mask, input.shape, input.device)
        input = input.masked_fill(mask, -torch.inf)
    return (KeepLargest.apply if use_kernels(input) else reference.keep_largest)(input, mode, k, factor * 1.0)


def top_k_softmax(input: Tensor, k: int, mask: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """The softmax of `input * scale` over the `k` largest of each row, and zero elsewhere. Of equals the first win.

    Args:
        input: `[..., width]`, at most 32,768 wide.
        k: How many of each row are kept.
        mask: Boolean, and broadcast to the input. It hides where it is True.
        scale: A positive factor on the input.
    """
    if not scale > 0:
        raise ValueError(f"scale must be positive, got {scale}")
    return _keep(input, "softmax", k, scale, mask)


def rectified_top_k(input: Tensor, k: int, *, rebase: bool = True) -> Tensor:
    """`relu(input - base)` for the `k` largest of each row, and zero elsewhere. Backward holds the base constant.

    Args:
        input: `[..., width]`, at most 32,768 wide.
        k: How many of each row are kept.
        rebase: The base is the least of those, if that is positive. Otherwise it is zero.
    """
    return _keep(input, "rebased" if rebase else "rectified", k, 1.0)


def sparse_relu(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`relu(input - mean - alpha * deviation)` over the last dimension. Backward holds both statistics constant.

    Args:
        input: `[..., width]`, at most 32,768 wide.
        alpha: How many standard deviations the threshold lies above the mean.
    """
    return _keep(input, "deviation", 1, alpha)
