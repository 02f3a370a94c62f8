"""The extension behind `apex.contrib.optimizers.FusedAdam`. Mode 0 puts eps inside the square root."""

import math

import torch
from torch import Tensor

from apex import _rules, _updates
from apex._lists import Lists, TensorLists, named
from apex._updates import group_of
from torchweld._interop import Number
from torchweld.optim import multi_tensor

_LISTS = "target exp_avg exp_avg_sq grad"


def adam_mt(
    chunk_size: int, noop_flag: Tensor | None, tensor_lists: TensorLists, lr: Number, beta1: float, beta2: float,
    eps: float, grad_scale: Number, step: int, mode: int, bias_correction: int, decay: float,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, eps, step, bias_correction, decay)
    _updates.early_adam(named(tensor_lists, _LISTS, "copy"), group, mode, grad_scale)


def adam(
    p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Number, beta1: float, beta2: float, eps: float,
    grad_scale: Number, step: int, mode: int, bias_correction: int, decay: float,
) -> None:  # fmt: skip
    lists = [[p], [m], [v], [g], [p_copy]][: 5 if p_copy.numel() else 4]
    adam_mt(0, None, lists, lr, beta1, beta2, eps, grad_scale, step, mode, bias_correction, decay)


@torch.no_grad()
def reversible_adam(
    p: Tensor, p_copy: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Number, beta1: float, beta2: float, eps: float,
    grad_scale: Number, step: int, mode: int, bias_correction: int, decay: float,
) -> None:  # fmt: skip
    """Leaves out the elements whose gradient is not finite. If there are any, the copy starts with infinity."""
    group = group_of(lr, beta1, beta2, eps, step, bias_correction, decay)
    _updates.early_adam(named([[p], [m], [v], [g]], _LISTS), group, mode, grad_scale, _rules.reversible_adam)
    if p_copy.numel():
        maybe_cast(None, p, p_copy)
        first = _as_floats(p_copy).view(-1)[:1]
        first.copy_(first.float().where(multi_tensor.all_finite([g]), math.inf))


def maybe_adam_undo(
    overflow_flag: Tensor, p: Tensor, m: Tensor, v: Tensor, g: Tensor, lr: Number, beta1: float, beta2: float,
    eps: float, grad_scale: Number, step: int, mode: int, bias_correction: int, decay: float,
) -> None:  # fmt: skip
    group, skip = group_of(lr, beta1, beta2, eps, step, bias_correction, decay), overflow_flag == 0
    _updates.early_adam(named([[p], [m], [v], [g]], _LISTS), group, mode, grad_scale, _rules.undo_adam, skip)


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor.view(torch.float8_e5m2) if tensor.dtype == torch.uint8 else tensor


@torch.no_grad()
def strided_check_finite(overflow_flag: Tensor, p_copy: Tensor, stride: int, clear_overflow_first: int) -> None:
    if clear_overflow_first:
        overflow_flag.zero_()
    overflow_flag.masked_fill_(~_as_floats(p_copy.reshape(-1)[::stride]).float().isfinite().all(), 1)


def maybe_cast_mt(chunk_size: int, overflow_flag: Tensor | None, tensor_lists: TensorLists) -> None:
    """Copies unless the flag is set. Bytes are e5m2 floats, and keep their bits if both sides are bytes."""
    columns = {name: list(tensors) for name, tensors in named(tensor_lists, "grad target").items()}
    for slot, (source, destination) in enumerate(zip(*tensor_lists, strict=False)):
        if source.dtype != destination.dtype:
            columns["grad"][slot], columns["target"][slot] = _as_floats(source), _as_floats(destination)
    skip = overflow_flag if overflow_flag is not None and overflow_flag.numel() else None
    Lists(columns, {"gain": 1.0}, skip=skip).update(_rules.copy)


def maybe_cast(overflow_flag: Tensor | None, p_in: Tensor, p_out: Tensor) -> None:
    maybe_cast_mt(0, overflow_flag, [[p_in], [p_out]])
