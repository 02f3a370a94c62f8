"""Adam and AdamW, and the moments that LAMB shares with them."""

from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._core.checks import check_choice
from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions, check_range
from torchweld._engine.settings import Group, Number, log
from torchweld._engine.state import Slot

BiasCorrection = bool | Literal["step"]
MOMENT_SLOTS = {"exp_avg": Slot(), "exp_avg_sq": Slot(signed=False)}
_AMSGRAD_SLOTS = {**MOMENT_SLOTS, "max_exp_avg_sq": Slot(signed=False)}


def moments(p: Any, g: Any, state: Any, h: Any, on: Any) -> tuple[Any, Any]:
    if not on.decoupled_weight_decay:
        g = g + h.weight_decay * p
    v = h.beta2 * state[1] + h.rest2 * g * g
    if on.clips_sigmas:
        bound = h.clip_sigmas * torch.sqrt(v)
        g = torch.clamp(g, -bound, bound)
    return h.beta1 * state[0] + h.rest1 * g, v


def debias(step: Any, log_beta: Any) -> Any:
    """1 / (1 - beta^step), which keeps its digits when beta is near 1."""
    return -1 / torch.expm1(step * log_beta)


def direction(p: Any, m: Any, v: Any, step: Any, h: Any, on: Any) -> Any:
    if on.bias_correction == "moments":
        m = m * debias(step, h.log_beta1)
        v = v * debias(step, h.log_beta2)
    if on.eps_inside_sqrt:
        update = m / torch.sqrt(v + h.eps)
    else:
        update = m / (torch.sqrt(v) + h.eps)
    if on.decoupled_weight_decay:
        update = update + h.weight_decay * p
    return update


def rate(step: Any, h: Any, on: Any) -> Any:
    lr = h.lr
    if on.bias_correction == "step":
        lr = lr * debias(step, h.log_beta1) / torch.sqrt(debias(step, h.log_beta2))
    return lr


def adam(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    m, v = moments(p, g, state, h, on)
    if on.amsgrad:
        peak = torch.maximum(state[2], v)
        new_state: Any = (m, v, peak)
    else:
        peak, new_state = v, (m, v)
    return p - rate(t[0], h, on) * direction(p, m, peak, t[0], h, on), new_state


def check_betas(group: Group) -> None:
    if len(group["betas"]) != 2:
        raise ValueError(f"betas must be two numbers, got {group['betas']}")
    for index, beta in enumerate(group["betas"]):
        check_range(f"betas[{index}]", beta, below=1)
    check_range("eps", group["eps"])


def beta_numbers(group: Group) -> dict[str, Number]:
    beta1, beta2 = group["betas"]
    return {
        "lr": group["lr"],
        "weight_decay": group["weight_decay"],
        "eps": group["eps"],
        "beta1": beta1,
        "rest1": 1 - beta1 if group.get("grad_averaging", True) else 1.0,
        "log_beta1": log(beta1),
        "beta2": beta2,
        "rest2": 1 - beta2,
        "log_beta2": log(beta2),
    }


def moment_flags(group: Group) -> dict[str, Any]:
    check_choice("bias_correction", group["bias_correction"], (True, False, "step"))
    return {
        "decoupled_weight_decay": bool(group["decoupled_weight_decay"]),
        "eps_inside_sqrt": bool(group["eps_inside_sqrt"]),
        "bias_correction": {True: "moments", False: "none", "step": "step"}[group["bias_correction"]],
        "clips_sigmas": bool(group.get("clip_sigmas")),
    }


class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments and state. `foreach`, `fused` and `capturable` change nothing.

    Args:
        max_grad_norm: Clip the gradients' global norm inside the step, and skip the step if it is not finite.
        eps_inside_sqrt: Divide by `sqrt(v + eps)` instead of `sqrt(v) + eps`.
        bias_correction: True corrects the moments. "step" leaves them, and scales the whole step instead.
        clip_sigmas: Clamp the gradient that enters the first moment to this many times `sqrt(v)`.

    Attributes:
        grad_norm: The gradients' global norm in the last step, unscaled and before clipping; None if the step did not
            need it. Every optimizer with `max_grad_norm` has it.
    """

    _takes_int8_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool = False,
        bias_correction: BiasCorrection = True,
        clip_sigmas: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad,
            "foreach": foreach, "maximize": maximize, "capturable": capturable, "differentiable": differentiable,
            "fused": fused, "decoupled_weight_decay": decoupled_weight_decay, "max_grad_norm": max_grad_norm,
            "eps_inside_sqrt": eps_inside_sqrt, "bias_correction": bias_correction, "clip_sigmas": clip_sigmas,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def _check(self, group: Group) -> None:
        check_betas(group)
        check_range("clip_sigmas", group["clip_sigmas"])

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return _AMSGRAD_SLOTS if group["amsgrad"] else MOMENT_SLOTS

    def _flags(self, group: Group) -> dict[str, Any]:
        return {**moment_flags(group), "amsgrad": bool(group["amsgrad"])}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {**beta_numbers(group), "clip_sigmas": group["clip_sigmas"]}

    def _update(self, bucket: Bucket) -> None:
        bucket.update(adam, state=list(_AMSGRAD_SLOTS if bucket.flags.amsgrad else MOMENT_SLOTS), scalars=["step"])


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and state, and the additions of `Adam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool = False,
        bias_correction: BiasCorrection = True,
        clip_sigmas: float = 0.0,
        **shared: Unpack[SharedOptions],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable, fused=fused, decoupled_weight_decay=True, max_grad_norm=max_grad_norm,
            eps_inside_sqrt=eps_inside_sqrt, bias_correction=bias_correction, clip_sigmas=clip_sigmas, **shared,
        )  # fmt: skip

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # As torch's does, also on loading the state of an Adam.
            group["decoupled_weight_decay"] = True
