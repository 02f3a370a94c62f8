"""LAMB. The second pass computes the update again from the moments, which is cheaper than storing it."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._engine.bucket import Bucket
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions
from torchweld._engine.rule import Flags, record_type
from torchweld._engine.settings import Group, Number
from torchweld._engine.state import Slot
from torchweld.optim._adam import (
    MOMENT_SLOTS,
    BiasCorrection,
    beta_numbers,
    check_betas,
    direction,
    moment_flags,
    moments,
    rate,
)

_MOMENTS = tuple(MOMENT_SLOTS)


def lamb_moments(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    m, v = moments(p, g, state, h, on)
    update = direction(p, m, v, t[0], h, on)
    return (p * p, update * update), (m, v)


def trust_ratio(weight_squares: Any, update_squares: Any, h: Any, on: Any) -> Any:
    adapts = (weight_squares != 0) & (update_squares != 0)
    if not on.always_adapt:
        adapts = adapts & (h.weight_decay != 0)
    ratio = torch.sqrt(weight_squares) / torch.sqrt(update_squares)
    return torch.where(adapts, torch.clamp(ratio, h.min_trust_ratio, h.max_trust_ratio), 1.0)


def lamb(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    size = rate(t[0], h, on) * trust_ratio(t[1], t[2], h, on)
    return p - size * direction(p, state[0], state[1], t[0], h, on), ()


class LAMB(FusedOptimizer):
    """Adam's update, scaled for each tensor by the trust ratio `‖weight‖ / ‖update‖`. The default rule is Apex's.

    The arguments not listed here are those of `Adam`.

    Args:
        grad_averaging: Weigh the gradient by `1 - beta1` in the first moment, instead of by 1.
        always_adapt: Apply the ratio also in groups with no weight decay, as NVLAMB and DeepSpeed do.
        min_trust_ratio: The least that the ratio may be. It is 1 where either norm is zero.
        max_trust_ratio: The most that it may be.
    """

    _takes_int8_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
        maximize: bool = False,
        decoupled_weight_decay: bool = True,
        eps_inside_sqrt: bool = False,
        bias_correction: BiasCorrection = True,
        grad_averaging: bool = True,
        always_adapt: bool = False,
        min_trust_ratio: float = 0.0,
        max_trust_ratio: float = math.inf,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm,
            "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay, "eps_inside_sqrt": eps_inside_sqrt,
            "bias_correction": bias_correction, "grad_averaging": grad_averaging, "always_adapt": always_adapt,
            "min_trust_ratio": min_trust_ratio, "max_trust_ratio": max_trust_ratio,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def _reset(self) -> None:
        super()._reset()
        self._measured: list[tuple[list[int], list[int], Flags, Tensor]] = []

    def trust_ratios(self) -> dict[Tensor, Tensor]:
        """The ratio of each parameter that the last step updated, as a scalar on its device."""
        params = self._params()
        ratios: dict[int, Tensor] = {}
        for identities, rows, flags, sums in self._measured:
            numbers = self._settings.table(sums.device, sums.dtype)[rows]
            h = record_type(self._settings.names)(*numbers.unbind(1))
            ratios.update(zip(identities, trust_ratio(sums[:, 0], sums[:, 1], h, flags), strict=True))
        return {params[identity]: ratios[identity] for identity in sorted(ratios)}

    def _check(self, group: Group) -> None:
        check_betas(group)
        low, high = group["min_trust_ratio"], group["max_trust_ratio"]
        if not 0 <= low <= high:
            raise ValueError(f"min_trust_ratio must be between 0 and max_trust_ratio, got {low} and {high}")

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return MOMENT_SLOTS

    def _flags(self, group: Group) -> dict[str, Any]:
        return {**moment_flags(group), "always_adapt": bool(group["always_adapt"])}

    def _numbers(self, group: Group) -> dict[str, Number]:
        return {**beta_numbers(group), **{name: group[name] for name in ("min_trust_ratio", "max_trust_ratio")}}

    def _step(self) -> None:
        self._measured = []
        super()._step()

    def _update(self, bucket: Bucket) -> None:
        sums = bucket.measure(lamb_moments, 2, state=_MOMENTS, scalars=["step"])
        bucket.update(lamb, state=_MOMENTS, scalars=["step"], sums=sums)
        self._measured.append((bucket.identities, bucket.rows, bucket.flags, sums))
