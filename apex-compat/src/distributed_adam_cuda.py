"""The extension behind `DistributedFusedAdam`. `grad_scale` multiplies the gradients."""

from typing import Any

from torch import Tensor

from apex import _updates
from apex._lists import TensorLists, named
from apex._updates import group_of
from fused_adam_cuda import maybe_cast_mt
from torchweld._interop import Number

_LISTS = "target exp_avg exp_avg_sq grad copy"


def multi_tensor_fused_adam_capturable(
    chunk_size: int, noop_flag: Tensor | None, tensor_lists: TensorLists, grad_scale: Tensor, lr: Number, beta1: float,
    beta2: float, eps: float, step: int | Tensor, mode: int, bias_correction: int, weight_decay: float,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, eps, step, bias_correction, weight_decay)
    _updates.adam(named(tensor_lists, _LISTS), group, mode, grad_scale, noop_flag)


def _adam_of_2020(
    tensor_lists: TensorLists, beta1: Tensor, beta2: Tensor, bias_correction: Tensor, eps: Tensor, weight_decay: Tensor,
    lr: Number, grad_scale: Number, step: int, eps_mode: int,
) -> None:  # fmt: skip
    """The vectors hold a value for each tensor, and here `grad_scale` divides."""
    group = {
        "lr": lr, "betas": (beta1, beta2), "bias_correction": bias_correction, "step": step, "eps": eps,
        "weight_decay": weight_decay,
    }  # fmt: skip
    columns = named(tensor_lists, "target exp_avg exp_avg_sq grad", "copy")
    _updates.adam_by_tensor(columns, group, eps_mode, 1 / grad_scale)


def multi_tensor_fused_adam(chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, *numbers: Any) -> None:
    """Both signatures have nine numbers. The third is beta1, or in that of 2020 a vector of integers."""
    if len(numbers) != 9:
        raise TypeError(f"multi_tensor_fused_adam takes 12 arguments, got {3 + len(numbers)}")
    if isinstance(numbers[2], Tensor) and not numbers[2].is_floating_point():
        _adam_of_2020(tensor_lists, *numbers)
    else:
        multi_tensor_fused_adam_capturable(chunk_size, None, tensor_lists, *numbers)


def multi_tensor_fused_adam_with_param_remainders(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, grad_scale: Tensor, lr: Number, beta1: float,
    beta2: float, eps: float, step: int, mode: int, bias_correction: int, weight_decay: float,
) -> None:  # fmt: skip
    columns = named(tensor_lists, "source remainder exp_avg exp_avg_sq grad target")
    pairs = zip(columns.pop("source"), columns["target"], strict=True)
    if apart := [(source, target) for source, target in pairs if source.data_ptr() != target.data_ptr()]:
        maybe_cast_mt(chunk_size, None, list(zip(*apart, strict=True)))
    _updates.adam(columns, group_of(lr, beta1, beta2, eps, step, bias_correction, weight_decay), mode, grad_scale)
