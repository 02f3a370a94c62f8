"""Adafactor, whose second moment is the outer product of row and column averages."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._engine.bucket import Bucket, Member
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions, check_range
from torchweld._engine.rule import Flags, Spread
from torchweld._engine.settings import Group, Number, log
from torchweld._engine.state import Slot


def _blend(average: Any, sample: Any, step: Any, h: Any, on: Any) -> Any:
    if on.fixed_beta2:
        weight = h.rest2 / -torch.expm1(step * h.log_beta2)
    else:
        weight = torch.exp(h.beta2_decay * torch.log(step))
    return average + weight * (sample - average)


def _adafactor_moments(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return _blend(p, g / t[1], t[0], h, on), ()


def _scaled(g: Any, state: Any, rows: Any, h: Any, on: Any) -> Any:
    """The gradient over the root of its second moment. A factored state is the row, the column and the rows' sum."""
    eps = h.eps1 + h.default_eps1 * on.dtype_eps
    variance = state[0]
    if on.factored:
        variance = variance / torch.maximum(state[2] / rows, eps) * state[1]
    return g / torch.maximum(torch.sqrt(variance), eps)


def _adafactor_norms(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    new_state: Any = ()
    if not on.factored:
        state = (_blend(state[0], g * g, t[0], h, on),)
        new_state = state
    update = _scaled(g, state, t[1], h, on)
    return (p * p, update * update), new_state


def _adafactor(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    step, rows, size, weight_squares, update_squares = t
    rate = h.lr
    if on.relative_step:
        rate = torch.minimum(rate, 1 / torch.sqrt(step)) * torch.maximum(torch.sqrt(weight_squares / size), h.eps2)
    excess = torch.sqrt(update_squares / size) / h.d
    rate = torch.where(excess > 1, rate / excess, rate)
    return p - (h.lr * h.weight_decay * p + rate * _scaled(g, state, rows, h, on)), ()


class Adafactor(FusedOptimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`. The factored averages are always fp32.

    Args:
        max_grad_norm: Clip the gradients' global norm inside the step, and skip the step if it is not finite.
        beta2: A fixed, bias-corrected decay of the averages, in place of the schedule of `beta2_decay`.
        relative_step: If False, the step size is `lr` itself, not `min(lr, 1 / sqrt(step))` times the weight's RMS.
    """

    _needs_row_major = True
    _masks_in_its_pass = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        beta2: float | None = None,
        relative_step: bool = True,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize, "max_grad_norm": max_grad_norm, "beta2": beta2, "relative_step": relative_step,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def _check(self, group: Group) -> None:
        if not group["beta2_decay"] <= 0:
            raise ValueError(f"beta2_decay must not be positive, got {group['beta2_decay']}")
        if not group["d"] >= 1:
            raise ValueError(f"d must be at least 1, got {group['d']}")
        check_range("eps[0]", group["eps"][0] or 0.0)
        check_range("eps[1]", group["eps"][1])
        check_range("beta2", group["beta2"] or 0.0, below=1)

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        if param.is_complex():
            raise TypeError("Adafactor does not take complex parameters")
        if param.dim() < 2:
            return {"variance": Slot()}
        *batch, rows, columns = param.shape
        return {"row_var": Slot((*batch, rows, 1), reduced=-1), "col_var": Slot((*batch, 1, columns), reduced=-2)}

    def _flags(self, group: Group) -> dict[str, Any]:
        return {"fixed_beta2": group["beta2"] is not None, "relative_step": bool(group["relative_step"])}

    def _member(self, slot: int, param: Tensor, grad: Tensor, group: Group, flags: dict[str, Any]) -> Member:
        # With a precision option the arithmetic is that of fp32 weights, so eps1 is theirs.
        dtype = torch.float32 if group["precision"] and param.itemsize == 2 else param.dtype
        flags = {**flags, "factored": param.dim() > 1, "dtype_eps": torch.finfo(dtype).eps}
        return super()._member(slot, param, grad, group, flags)

    def _numbers(self, group: Group) -> dict[str, Number]:
        (eps1, eps2), beta2 = group["eps"], group["beta2"] or 0.0
        return {
            **{name: group[name] for name in ("lr", "weight_decay", "beta2_decay", "d")},
            "eps1": eps1 or 0.0, "default_eps1": float(eps1 is None), "eps2": eps2,
            "rest2": 1 - beta2, "log_beta2": log(beta2),
        }  # fmt: skip

    def _update(self, bucket: Bucket) -> None:
        factored = bucket.flags.factored
        facts = bucket.counts([(shape[-2] if factored else 1, shape.numel()) for shape in bucket.shapes])
        state: dict[str, Any] = {"state": ["variance"]}
        if factored:
            spread, _row_totals = _average_factors(bucket)  # The totals must outlive the launches below.
            state = {"spread": spread}
        sums = bucket.measure(_adafactor_norms, 2, scalars=["step"], sums=facts, **state)
        bucket.update(_adafactor, scalars=["step"], sums=torch.cat([facts, sums], 1), **state)


def _attach_lines(bucket: Bucket, sums: Tensor, counts: list[int], axis: int) -> None:
    if bucket.sharding is not None:
        bucket.sharding.all_reduce(sums, axis=axis)
    bucket.attach("lines", sums.split(counts))


def _average_factors(bucket: Bucket) -> tuple[list[Spread], Tensor]:
    """Updates the row and column averages, and says how they and the rows' totals spread over each matrix."""
    shapes = [(math.prod(shape[:-2]), shape[-2], shape[-1]) for shape in bucket.local_shapes]
    flags = Flags(fixed_beta2=bucket.flags.fixed_beta2)
    row_sums, column_sums = bucket.factor_sums(shapes)
    for name, axis, sums, counts in (
        ("row_var", -1, row_sums, [b * r for b, r, _ in shapes]),
        ("col_var", -2, column_sums, [b * c for b, _, c in shapes]),
    ):
        _attach_lines(bucket, sums, counts, axis)
        lengths = bucket.counts([[max(shape[axis], 1)] for shape in bucket.shapes])
        bucket.update(_adafactor_moments, target=name, grad="lines", scalars=["step"], sums=lengths, flags=flags)
    row_totals = bucket.line_sums("row_var", [(b, r, 1) for b, r, _ in shapes])
    _attach_lines(bucket, row_totals, [b for b, _, _ in shapes], -2)
    widths = tuple(c for _, _, c in shapes)
    areas = tuple(r * c for _, r, c in shapes)
    return [Spread("row_var", widths), Spread("col_var", areas, widths), Spread("lines", areas)], row_totals
