"""Adagrad."""

from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions, check_range
from torchweld._engine.settings import Group, Number
from torchweld._engine.state import Slot


def adagrad_rule(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    if not on.decoupled_weight_decay:
        g = g + h.weight_decay * p
    squares = state[0] + g * g
    update = g / (torch.sqrt(squares) + h.eps)
    if on.decoupled_weight_decay:
        update = update + h.weight_decay * p
    return p - h.lr / (1 + (t[0] - 1) * h.lr_decay) * update, (squares,)


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`. A sparse gradient is made dense first.

    Args:
        max_grad_norm: Clip the gradients' global norm inside the step, and skip the step if it is not finite.
        decoupled_weight_decay: Add the decay to the update instead of the gradient.
    """

    _takes_sparse_gradients = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps,
            "initial_accumulator_value": initial_accumulator_value, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable, "fused": fused, "max_grad_norm": max_grad_norm,
            "decoupled_weight_decay": decoupled_weight_decay,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def share_memory(self) -> None:
        """Makes the state now and puts it in shared memory, for training from several processes."""
        for group in self.param_groups:
            for param in group["params"]:
                for value in self._complete_state(param, group).values():
                    value.share_memory_()

    def _check(self, group: Group) -> None:
        for name in ("lr_decay", "initial_accumulator_value", "eps"):
            check_range(name, group[name])

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return {"sum": Slot(value=group["initial_accumulator_value"])}

    def _flags(self, group: Group) -> dict[str, Any]:
        return {"decoupled_weight_decay": bool(group["decoupled_weight_decay"])}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps")}

    def _update(self, bucket: Bucket) -> None:
        bucket.update(adagrad_rule, state=["sum"], scalars=["step"])
