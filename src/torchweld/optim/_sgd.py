"""Stochastic gradient descent."""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions, check_range
from torchweld._engine.settings import Group, Number
from torchweld._engine.state import Slot


def sgd_rule(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    if not on.decoupled_weight_decay:
        g = g + h.weight_decay * p
    if on.momentum:
        velocity = h.momentum * state[0] + torch.where(t[0] == 1, 1.0, h.undamped) * g
        g = g + h.momentum * velocity if on.nesterov else velocity
        state = (velocity,)
    if on.decoupled_weight_decay:
        g = g + h.weight_decay * p
    return p - h.lr * g, state


class SGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`. A sparse gradient is made dense first.

    Args:
        max_grad_norm: Clip the gradients' global norm inside the step, and skip the step if it is not finite.
        decoupled_weight_decay: Add the decay after the momentum instead of before it.
    """

    _takes_sparse_gradients = True
    _takes_int8_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov,
            "maximize": maximize, "foreach": foreach, "differentiable": differentiable, "fused": fused,
            "max_grad_norm": max_grad_norm, "decoupled_weight_decay": decoupled_weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def _check(self, group: Group) -> None:
        check_range("momentum", group["momentum"])
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a momentum and zero dampening")

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return {"momentum_buffer": Slot()} if group["momentum"] else {}

    def _flags(self, group: Group) -> dict[str, Any]:
        return {name: bool(group[name]) for name in ("momentum", "nesterov", "decoupled_weight_decay")}

    def _numbers(self, group: Group) -> dict[str, Number]:
        numbers = {name: group[name] for name in ("lr", "weight_decay", "momentum")}
        return {**numbers, "undamped": 1 - group["dampening"]}

    def _update(self, bucket: Bucket) -> None:
        bucket.update(sgd_rule, state=["momentum_buffer"] if bucket.flags.momentum else [], scalars=["step"])
