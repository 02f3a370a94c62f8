"""One step of each optimizer on lists of tensors, for the extension modules and the optimizer classes alike.

The lists are "target", "grad" and the state's. "copy" gets the new weights too. "master" or "remainder" holds the
digits that 16-bit targets lack. The hyperparameters are a parameter group in Apex's layout.
"""

import math
from typing import Any

import torch
from torch import Tensor

from apex import _rules
from apex._lists import Lists, Tensors
from torchweld._interop import Columns, Flags, Number, ParamGroup, Rule, absolute_gradient, beta_numbers

_STATE = ("exp_avg", "exp_avg_sq", "copy")
_ANY_RATIO = {"min_trust_ratio": 0.0, "max_trust_ratio": math.inf}


def group_of(
    lr: Number, beta1: float, beta2: float, eps: float, step: Any, bias_correction: Any, decay: float
) -> ParamGroup:
    return {
        "lr": lr, "betas": (float(beta1), float(beta2)), "eps": eps, "step": step,
        "bias_correction": bias_correction, "weight_decay": decay,
    }  # fmt: skip


def _flags(columns: Columns, **flags: Any) -> Flags:
    precision = next((name for name in ("master", "remainder") if name in columns), None)
    return Flags(precision=precision, copies="copy" in columns, **flags)


def _moment_lists(
    columns: Columns, group: ParamGroup, gain: Number, skip: Tensor | None, correction: str, **flags: bool
) -> Lists:
    numbers = {**beta_numbers(group), "step": group["step"], "gain": gain, **_ANY_RATIO}
    correction = correction if group["bias_correction"] else "none"
    return Lists(columns, numbers, _flags(columns, bias_correction=correction, clips_sigmas=False, **flags), skip)


def adam(columns: Columns, group: ParamGroup, decoupled: Any, gain: Number = 1.0, skip: Tensor | None = None) -> None:
    flags = {"decoupled_weight_decay": bool(decoupled), "eps_inside_sqrt": False}
    _moment_lists(columns, group, gain, skip, "moments", **flags).update(_rules.adam, _STATE)


def early_adam(
    columns: Columns,
    group: ParamGroup,
    eps_mode: int,
    scale: Number,
    rule: Rule = _rules.adam,
    skip: Tensor | None = None,
) -> None:
    """The Adam of `apex.contrib`, whose bias correction scales the whole step."""
    flags = {"decoupled_weight_decay": True, "eps_inside_sqrt": not eps_mode}
    _moment_lists(columns, group, 1 / scale, skip, "step", **flags).update(rule, _STATE)


def sgd(
    columns: Columns, group: ParamGroup, first_run: Any, decay_last: Any, gain: Number = 1.0, skip: Tensor | None = None
) -> None:
    numbers = {name: group[name] for name in ("lr", "weight_decay", "momentum")}
    numbers |= {"undamped": 1 - group["dampening"], "first_run": bool(first_run), "gain": gain}
    momentum, nesterov = bool(group["momentum"]), bool(group["nesterov"])
    flags = _flags(columns, momentum=momentum, nesterov=nesterov, decoupled_weight_decay=bool(decay_last))
    Lists(columns, numbers, flags, skip).update(_rules.sgd, ["momentum_buffer", "copy"] if momentum else ["copy"])


def adagrad(columns: Columns, group: ParamGroup, decoupled: Any) -> None:
    numbers = {name: group[name] for name in ("lr", "weight_decay", "eps")} | {"lr_decay": 0.0, "step": 1.0}
    Lists(columns, numbers, Flags(decoupled_weight_decay=bool(decoupled))).update(_rules.adagrad, ["sum"])


def squares(tensors: Tensors, gain: Number = 1.0, skip: Tensor | None = None) -> Tensor:
    """Each tensor's sum of squares."""
    return Lists({"target": tensors}, {"gain": gain}, skip=skip).measure(_rules.squares)[:, 0]


def novograd_norms(grads: Tensors, norm_type: float) -> Tensor:
    """Each gradient's largest magnitude, or its sum of squares: what NovoGrad averages."""
    if norm_type not in (0, 2, math.inf):
        raise RuntimeError(f"norm_type must be 2, or 0 for the largest magnitude, got {norm_type}")
    if norm_type == 2:
        return squares(grads)
    return Lists({"target": grads}, {"gain": 1.0}).measure(absolute_gradient, largest=True)[:, 0]


@torch.no_grad()
def novograd(columns: Columns, group: ParamGroup, decoupled: Any, averages: Tensor) -> None:
    """`averages` holds each tensor's running norm, and is updated in place."""
    if averages.shape != (len(columns["target"]),):
        raise ValueError(f"there must be a norm for each of {len(columns['target'])} tensors, got {averages.numel()}")
    flags = Flags(decoupled_weight_decay=bool(decoupled), bias_correction=bool(group["bias_correction"]))
    lists = Lists(columns, {**beta_numbers(group), "step": group["step"]}, flags)
    latest, rest = novograd_norms(columns["grad"], group["norm_type"]).to(averages), 1 - group["betas"][1]
    if group["norm_type"] == 2:
        averages.square_().lerp_(latest, rest).sqrt_()
    else:
        averages.lerp_(latest, rest)
    lists.update(_rules.novograd, ["exp_avg"], averages[:, None])


def clip_factor(norm: Number, limit: Number | None) -> Number:
    """LAMB's, which has no epsilon. A limit of zero or None turns clipping off."""
    if limit is None or (not isinstance(limit, Tensor) and limit <= 0):
        return 1.0
    norm = torch.as_tensor(norm)
    return torch.where((norm > limit) & (limit > 0), limit / norm, 1.0)


def lamb(
    columns: Columns, group: ParamGroup, decoupled: Any, use_nvlamb: Any, gain: Number, skip: Tensor | None = None
) -> Tensor:
    """Returns the sums of squares of each weight and each update."""
    flags = {"decoupled_weight_decay": bool(decoupled), "eps_inside_sqrt": False, "always_adapt": bool(use_nvlamb)}
    lists = _moment_lists(columns, group, gain, skip, "moments", **flags)
    sums = lists.measure(_rules.lamb_moments, _STATE[:2], terms=2)
    lists.update(_rules.lamb_weights, _STATE, sums)
    return sums


def _per_tensor(like: Tensor, *values: Number) -> Tensor:
    """Vectors and scalars side by side, as `[tensors, count]`."""
    parts = [torch.as_tensor(value, dtype=torch.float32, device=like.device).flatten() for value in values]
    return torch.stack(torch.broadcast_tensors(*parts), 1)


def _moment_numbers(group: ParamGroup) -> Tensor:
    """Each tensor's beta1, beta2, 1/c1, 1/c2, eps and decay."""
    decay = group["weight_decay"]
    beta1, beta2, step, corrects, _ = _per_tensor(
        decay, *group["betas"], group["step"], group["bias_correction"], decay
    ).T
    first, second = (torch.where(corrects != 0, -1 / torch.expm1(step * beta.log()), 1.0) for beta in (beta1, beta2))
    return _per_tensor(decay, beta1, beta2, first, second, group["eps"], decay)


def adam_by_tensor(columns: Columns, group: ParamGroup, eps_mode: int, gain: Number) -> None:
    """AdamW, in which any hyperparameter but the rate may be a vector."""
    lists = Lists(columns, {"lr": group["lr"], "gain": gain}, _flags(columns, eps_inside_sqrt=not eps_mode))
    lists.update(_rules.adam_by_tensor, _STATE, _moment_numbers(group))


def lamb_direction(
    columns: Columns, group: ParamGroup, decoupled: Any, gain: Number = 1.0, skip: Tensor | None = None
) -> None:
    """LAMB's first half, from the list "weight" to the target. Any hyperparameter may be a vector."""
    lists = Lists(columns, {"gain": gain}, Flags(decoupled_weight_decay=bool(decoupled)), skip)
    lists.update(_rules.lamb_direction, ["exp_avg", "exp_avg_sq", "weight"], _moment_numbers(group))


def lamb_descent(
    columns: Columns, norms: tuple[Tensor, Tensor], lr: Number, decay: Number, use_nvlamb: Any, skip: Tensor | None
) -> None:
    """LAMB's second half, given the weights' norms and the updates'."""
    numbers = {"lr": lr, "use_nvlamb": bool(use_nvlamb), **_ANY_RATIO}
    lists = Lists(columns, numbers, _flags(columns, always_adapt=True), skip)
    lists.update(_rules.lamb_descent, ["copy"], _per_tensor(norms[0], *norms, decay))
