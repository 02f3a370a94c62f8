"""Optimizers for embedding tables. A step reads and writes only the rows that the batch used."""

from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT

from torchweld._engine.optimizer import check_range
from torchweld._engine.row_optimizer import RowOptimizer
from torchweld._engine.settings import Group, Number
from torchweld._engine.state import Slot
from torchweld.optim._adam import adam, beta_numbers, check_betas, moment_flags


def sparse_sgd(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return p - h.lr * g, ()


def _rowwise_adagrad(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    total = state[0] + t[1]
    if on.decay == "decoupled":
        p = p - h.lr * h.weight_decay * p
    return p - h.lr / (torch.sqrt(total) + h.eps) * g, (total,)


class SparseSGD(RowOptimizer):
    """Plain gradient descent on the rows of a sparse gradient.

    Args:
        precision: "stochastic" rounds 16-bit weights at random, so that small updates are not lost.
        in_backward: Update inside the backward of each of our lookups, and store no gradient.
        grad_scaler: With `in_backward`, the scaler of the loss, for where backward cannot find it by itself.
    """

    _rule = sparse_sgd

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        maximize: bool = False,
        precision: str | None = None,
        in_backward: bool = False,
        grad_scaler: GradScaler | None = None,
    ) -> None:
        defaults = {"lr": lr, "maximize": maximize}
        super().__init__(params, defaults, precision, in_backward, grad_scaler)

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {"lr": group["lr"]}


class RowwiseAdagrad(RowOptimizer):
    """Adagrad that keeps one number a row: the sum of the mean squares of its gradients.

    The other keywords are `SparseSGD`'s.

    Args:
        weight_decay: Adds this multiple of a row to its gradient, once in each step that uses the row.
        decoupled_weight_decay: Instead shrinks such a row by `lr * weight_decay`, as AdamW does.
    """

    _rule = _rowwise_adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        precision: str | None = None,
        in_backward: bool = False,
        grad_scaler: GradScaler | None = None,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        # Only if asked for: with new keys, torch.distributed.checkpoint would refuse older checkpoints.
        if weight_decay or decoupled_weight_decay:
            defaults |= {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, defaults, precision, in_backward, grad_scaler)

    def _check(self, group: Group) -> None:
        for name in ("eps", "initial_accumulator_value"):
            check_range(name, group[name])
        check_range("weight_decay", group.get("weight_decay", 0.0))

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return {"sum": Slot(shape=param.shape[:1], value=group["initial_accumulator_value"])}

    def _flags(self, group: Group) -> dict[str, Any]:
        decay = "decoupled" if group.get("decoupled_weight_decay") else "l2"
        return {"rowwise": True, "decay": decay if "weight_decay" in group else "none"}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {"lr": group["lr"], "eps": group["eps"], "weight_decay": group.get("weight_decay", 0.0)}


class SparseAdam(RowOptimizer):
    """`torch.optim.SparseAdam`, with fp32 moments. Keywords as `SparseSGD`'s."""

    _rule = adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        precision: str | None = None,
        in_backward: bool = False,
        grad_scaler: GradScaler | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}
        super().__init__(params, defaults, precision, in_backward, grad_scaler)

    def _check(self, group: Group) -> None:
        check_betas(group)

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return {"exp_avg": Slot(), "exp_avg_sq": Slot()}

    def _flags(self, group: Group) -> dict[str, Any]:
        options = {"decoupled_weight_decay": False, "eps_inside_sqrt": False, "bias_correction": "step"}
        return {**moment_flags(options), "amsgrad": False}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return beta_numbers({**group, "weight_decay": 0.0})
