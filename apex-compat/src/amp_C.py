"""Apex's multi-tensor extension. The chunk size is a tuning knob, and gradients are only read."""

import torch
from torch import Tensor

from apex import _rules, _updates
from apex._lists import Lists, TensorLists, named
from apex._updates import group_of
from torchweld._interop import Number

_ADAM_LISTS = "grad target exp_avg exp_avg_sq"


def _raise_flag(flag: Tensor, condition: Tensor) -> None:
    flag.masked_fill_(condition.to(flag.device), 1)


def _norms(flag: Tensor, squares: Tensor, per_tensor: bool | None) -> tuple[Tensor, Tensor]:
    squares = squares.float() if len(squares) else squares.to(flag.device)
    total = squares.sum(0, keepdim=True).sqrt_()
    _raise_flag(flag, total[0] * 0 != 0)
    return total, squares.sqrt() if per_tensor else squares[:0]


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Number) -> None:
    lists = Lists(named(tensor_lists, "target copy"), {"gain": scale})
    _raise_flag(noop_flag, lists.measure(_rules.scale, ["copy"]).any())


def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, a: Number, b: Number, arg_to_check: int
) -> None:
    numbers = {"a": a, "b": b, "checks_x": arg_to_check in (-1, 0), "checks_y": arg_to_check in (-1, 1)}
    lists = Lists(named(tensor_lists, "target grad copy"), numbers)
    _raise_flag(noop_flag, lists.measure(_rules.axpby, ["copy"]).any())


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, tensor_lists, 1.0, per_tensor)


def multi_tensor_l2norm_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _norms(noop_flag, _updates.squares(named(tensor_lists, "target")["target"], skip=noop_flag), per_tensor)


def multi_tensor_l2norm_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, scale: Number, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    lists = Lists(named(tensor_lists, "target copy"), {"gain": scale})
    return _norms(noop_flag, lists.measure(_rules.squares_and_scale, ["copy"])[:, 0], per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, inv_scale: Number, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _norms(noop_flag, _updates.squares(named(tensor_lists, "target")["target"], inv_scale), per_tensor)


def multi_tensor_sgd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, wd: float, momentum: float, dampening: float,
    lr: Number, nesterov: bool, first_run: bool, wd_after_momentum: bool, scale: Number,
) -> None:  # fmt: skip
    group = {"lr": lr, "weight_decay": wd, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
    columns = named(tensor_lists, "grad target momentum_buffer", "copy")
    _updates.sgd(columns, group, first_run, wd_after_momentum, scale, noop_flag)


def multi_tensor_adam(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Number, beta1: float, beta2: float,
    epsilon: float, step: int, mode: int, bias_correction: int, weight_decay: float,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, epsilon, step, bias_correction, weight_decay)
    _updates.adam(named(tensor_lists, _ADAM_LISTS), group, mode)


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: float, beta2: float,
    epsilon: float, step: Tensor, mode: int, bias_correction: int, weight_decay: float, inv_scale: Tensor,
) -> None:  # fmt: skip
    """With a fifth list of fp32 weights, those are stepped and the second list gets a copy."""
    columns = named(tensor_lists, "grad copy exp_avg exp_avg_sq target" if len(tensor_lists) == 5 else _ADAM_LISTS)
    group = group_of(lr, beta1, beta2, epsilon, step, bias_correction, weight_decay)
    _updates.adam(columns, group, mode, inv_scale, noop_flag)


multi_tensor_adam_capturable_master = multi_tensor_adam_capturable


def multi_tensor_adagrad(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Number, epsilon: float, mode: int,
    weight_decay: float,
) -> None:  # fmt: skip
    group = {"lr": lr, "eps": epsilon, "weight_decay": weight_decay}
    _updates.adagrad(named(tensor_lists, "grad target sum"), group, mode)


def multi_tensor_novograd(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, grad_norms: Tensor, lr: Number, beta1: float,
    beta2: float, epsilon: float, step: int, bias_correction: int, weight_decay: float, grad_averaging: int,
    mode: int, norm_type: int,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, epsilon, step, bias_correction, weight_decay)
    group |= {"grad_averaging": grad_averaging, "norm_type": norm_type}
    _updates.novograd(named(tensor_lists, "grad target exp_avg"), group, mode, grad_norms)
    _raise_flag(noop_flag, grad_norms.sum() * 0 != 0)


def multi_tensor_lamb(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Number, beta1: float, beta2: float,
    epsilon: float, step: int, bias_correction: int, weight_decay: float, grad_averaging: int, mode: int,
    global_grad_norm: Number, max_grad_norm: float, use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, epsilon, step, bias_correction, weight_decay) | {
        "grad_averaging": grad_averaging
    }
    gain = _updates.clip_factor(global_grad_norm, max_grad_norm)
    sums = _updates.lamb(named(tensor_lists, _ADAM_LISTS), group, mode, use_nvlamb, gain)
    _raise_flag(noop_flag, sums.sum() * 0 != 0)


def multi_tensor_lamb_mp(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, lr: Tensor, beta1: float, beta2: float,
    epsilon: float, step: Tensor, bias_correction: int, weight_decay: float, grad_averaging: int, mode: int,
    global_grad_norm: Tensor, max_grad_norm: Tensor, use_nvlamb: bool | None, found_inf: Tensor, inv_scale: Tensor,
) -> None:  # fmt: skip
    group = group_of(lr, beta1, beta2, epsilon, step, bias_correction, weight_decay) | {
        "grad_averaging": grad_averaging
    }
    gain = _updates.clip_factor(global_grad_norm, max_grad_norm) * inv_scale
    _updates.lamb(named(tensor_lists, _ADAM_LISTS, "copy"), group, mode, use_nvlamb, gain, noop_flag)


def multi_tensor_lamb_stage1_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_decay: Tensor, step: int, beta1: float,
    beta2: float, epsilon: float, global_grad_norm: Number, max_global_grad_norm: float,
) -> None:  # fmt: skip
    group = group_of(0.0, beta1, beta2, epsilon, step + 1, True, 0.0) | {"weight_decay": per_tensor_decay}
    gain = _updates.clip_factor(global_grad_norm, max_global_grad_norm)
    _updates.lamb_direction(named(tensor_lists, "grad weight exp_avg exp_avg_sq target"), group, True, gain)


def multi_tensor_lamb_stage2_cuda(
    chunk_size: int, noop_flag: Tensor, tensor_lists: TensorLists, per_tensor_param_norm: Tensor,
    per_tensor_update_norm: Tensor, lr: Number, weight_decay: float | None = None, use_nvlamb: bool | None = None,
) -> None:  # fmt: skip
    """The first version took no decay, and adapted every tensor's rate."""
    norms, adapts = (per_tensor_param_norm, per_tensor_update_norm), use_nvlamb or weight_decay is None
    _updates.lamb_descent(named(tensor_lists, "target grad"), norms, lr, weight_decay or 0.0, adapts, None)


@torch.no_grad()
def update_scale_hysteresis(
    current_scale: Tensor, growth_tracker: Tensor, hysteresis_tracker: Tensor, found_inf: Tensor,
    growth_factor: float, backoff_factor: float, growth_interval: int, hysteresis: int,
) -> Tensor:  # fmt: skip
    overflowed = found_inf.reshape(()) > 0
    hysteresis_tracker.copy_(torch.where(overflowed, hysteresis_tracker - 1, hysteresis))
    clean_steps = torch.where(overflowed, 0, growth_tracker + 1).reshape(())
    due, grown = clean_steps == growth_interval, current_scale * growth_factor
    growth_tracker.copy_(torch.where(due, 0, clean_steps))
    backs_off = overflowed & (hysteresis_tracker.reshape(()) <= 0)
    kept = torch.where(backs_off, current_scale * backoff_factor, current_scale)
    return current_scale.copy_(torch.where(due & grown.isfinite(), grown, kept))
