"""The dtypes in which ops compute."""

from typing import TypeVar

import torch
from torch import Tensor

from torchweld._core.versions import matmul_takes_tf32

_Optional = TypeVar("_Optional", Tensor, Tensor | None)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def cast(tensor: _Optional, dtype: torch.dtype) -> _Optional:
    """`tensor.to(dtype)`, which takes 2 µs of host time even when there is nothing to do."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype=dtype)


def dot_precision() -> str:
    """The `input_precision` under which `tl.dot` multiplies fp32 as torch's own products do."""
    return "tf32" if matmul_takes_tf32() else "ieee"


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply this tensor; None where autocast leaves it alone."""
    kind = "cuda" if tensor.is_cuda else tensor.device.type
    if tensor.dtype == torch.float64 or tensor.is_meta or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def for_matmul(input: Tensor) -> Tensor:
    """The input as autocast would hand it to a matrix product."""
    dtype = autocast_dtype(input)
    return input if dtype is None else cast(input, dtype)


def loss_dtype(logits: Tensor) -> torch.dtype:
    """The dtype that torch gives a loss: its input's, or fp32 under autocast."""
    return logits.dtype if autocast_dtype(logits) is None else torch.float32
