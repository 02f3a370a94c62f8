"""NovoGrad, whose second moment is one number per tensor."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._core.checks import check_choice
from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions
from torchweld._engine.rule import Flags, absolute_gradient, square_gradient
from torchweld._engine.settings import Group, Number
from torchweld._engine.state import Slot
from torchweld.optim._adam import beta_numbers, check_betas, debias


def _novograd_norm(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    old = p if on.max_norm else p * p
    if not on.init_zero:
        old = torch.where(t[0] == 1, t[1], old)
    average = h.beta2 * old + h.rest2 * t[1]
    return average if on.max_norm else torch.sqrt(average), ()


def novograd_rule(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    norm, lr = t[1], h.lr
    if on.bias_correction:
        norm = norm * torch.sqrt(debias(t[0], h.log_beta2))
        lr = lr * debias(t[0], h.log_beta1)
    scale = 1 / (norm + h.eps)
    if on.decoupled_weight_decay:
        m = h.beta1 * state[0] + h.rest1 * g
        p = p - (lr * scale * m + h.lr * h.weight_decay * p)
    else:
        m = h.beta1 * state[0] + h.rest1 * (scale * g + h.weight_decay * p)
        p = p - lr * m
    return p, (m,)


class NovoGrad(FusedOptimizer):
    """Momentum, divided by a running average of each tensor's gradient norm. The default rule is Apex's.

    The arguments not listed here are those of `Adam`.

    Args:
        decoupled_weight_decay: If False, the division and the decay both go inside the momentum, as in the paper.
        bias_correction: Whether the momentum and the average are corrected for starting at zero.
        grad_averaging: Weigh the gradient by `1 - beta1` in the momentum, instead of by 1.
        norm_type: 2, or `math.inf` for the largest magnitude.
        init_zero: Start the average at zero instead of at the first gradient's norm.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
        grad_averaging: bool = True,
        norm_type: float = 2,
        init_zero: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm,
            "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay, "bias_correction": bias_correction,
            "grad_averaging": grad_averaging, "norm_type": norm_type, "init_zero": init_zero,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def _check(self, group: Group) -> None:
        check_betas(group)
        check_choice("norm_type", group["norm_type"], (2, math.inf))
        check_choice("bias_correction", group["bias_correction"], (True, False))

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return {"exp_avg": Slot(), "exp_avg_norm": Slot(shape=())}

    def _flags(self, group: Group) -> dict[str, Any]:
        flags = {name: bool(group[name]) for name in ("decoupled_weight_decay", "bias_correction", "init_zero")}
        return {**flags, "max_norm": group["norm_type"] == math.inf}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return beta_numbers(group)

    def _update(self, bucket: Bucket) -> None:
        largest = bucket.flags.max_norm
        sums = bucket.measure(absolute_gradient if largest else square_gradient, largest=largest)
        flags = Flags(max_norm=largest, init_zero=bucket.flags.init_zero)
        bucket.update(_novograd_norm, target="exp_avg_norm", grad="step", scalars=["step"], sums=sums, flags=flags)
        bucket.update(novograd_rule, state=["exp_avg"], scalars=["step", "exp_avg_norm"])
