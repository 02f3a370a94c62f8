"""Argument checks shared by the public functions."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from torchweld._core.portable import is_tracing_for_onnx

_FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in _FLOAT_DTYPES:  # Checked here too, which saves every op a call.
        check_float_dtype(name, tensor.dtype)


def check_float_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_placed(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the input, got {tensor.device}")


def check_operand(name: str, tensor: Tensor | None, shape: Sequence[int], input: Tensor) -> None:
    """Checks an optional floating-point tensor that goes with `input`."""
    if tensor is None:
        return
    floating = isinstance(tensor, Tensor) and tensor.dtype in _FLOAT_DTYPES
    if not floating or tensor.shape != shape or tensor.device != input.device:
        check_float(name, tensor)
        check_placed(name, tensor, shape, input.device)


def check_integers(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {getattr(tensor, 'dtype', type(tensor).__name__)}")
    check_placed(name, tensor, shape, device)


def check_flags(name: str, flags: Tensor, device: torch.device) -> Tensor:
    """Returns the boolean tensor on `device`. It may come from the CPU."""
    if not isinstance(flags, Tensor) or flags.dtype != torch.bool:
        raise TypeError(f"{name} must be a boolean tensor, got {getattr(flags, 'dtype', type(flags).__name__)}")
    if not flags.is_cpu:
        check_placed(name, flags, flags.shape, device)
    return flags.to(device)


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int], device: torch.device) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"{name} must broadcast to shape {tuple(shape)}, got {tuple(tensor.shape)}")
    check_placed(name, tensor, tensor.shape, device)


def check_boundaries(name: str, boundaries: Tensor, packed: Tensor) -> None:
    """Checks the offsets of packed sequences. On the GPU their values are left to the kernel."""
    if boundaries.dtype not in (torch.int32, torch.int64) or boundaries.dim() != 1 or len(boundaries) == 0:
        raise TypeError(f"{name} must be a vector of int32 or int64, got {boundaries.dtype} {tuple(boundaries.shape)}")
    check_placed(name, boundaries, boundaries.shape, packed.device)
    if boundaries.is_cpu and not torch.compiler.is_compiling():
        offsets = boundaries.tolist()
        if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > len(packed):
            raise ValueError(f"{name} must rise from 0 to at most {len(packed)}, got {offsets}")


def check_probability(name: str, value: float) -> None:
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_count(name: str, value: int, low: int, high: int | None = None) -> None:
    if not isinstance(value, int) or value < low or (high is not None and value > high):
        bounds = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer, {bounds}, got {value!r}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def require(condition: Tensor, message: str, error: type[Exception] = ValueError) -> None:
    """On the GPU, reading the condition would sync, so it becomes a device assert."""
    if not condition.is_cpu or torch.compiler.is_compiling():
        if not is_tracing_for_onnx():  # ONNX has no assert.
            torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise error(message)


def check_cpu_indices(name: str, indices: Tensor, bound: int, ignored: int | None = None, lowest: int = 0) -> None:
    """Raises as torch does on the CPU. On the GPU, reading the indices would sync, so the kernel asserts instead."""
    if indices.is_cpu:
        bad = (indices < lowest) | (indices >= bound)
        if ignored is not None:
            bad &= indices != ignored
        if bad.any():
            raise IndexError(f"{name} {indices[bad][0].item()} is out of bounds.")
