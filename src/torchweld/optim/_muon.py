"""Muon. The engine writes each matrix's momentum, the matrices are orthogonalized in batches, and it applies them."""

from collections.abc import Iterable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchweld._core.checks import check_choice
from torchweld._core.sharding import is_sharded
from torchweld._engine import newton_schulz
from torchweld._engine.bucket import Bucket, Member, sort_into_buckets
from torchweld._engine.newton_schulz import Iteration
from torchweld._engine.optimizer import FusedOptimizer, SharedOptions, check_range
from torchweld._engine.rule import Flags
from torchweld._engine.settings import Group, Number
from torchweld._engine.staging import matrices_in_memory, matrix_shape, staging_for
from torchweld._engine.state import Slot
from torchweld.optim._adam import MOMENT_SLOTS, adam, beta_numbers, check_betas, moment_flags

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_ADAMW_FLAGS = {
    **moment_flags({"decoupled_weight_decay": True, "eps_inside_sqrt": False, "bias_correction": True}),
    "amsgrad": False,
}
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def _muon_momentum(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    average = h.momentum * state[0] + h.rest * g
    return h.momentum * average + h.rest * g if on.nesterov else average, (average,)


def _muon(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    rows, columns = t[1], t[2]
    if on.adjust_lr_fn == "match_rms_adamw":
        ratio = 0.2 * torch.sqrt(torch.maximum(rows, columns))
    elif on.adjust_lr_fn == "spectral_unclamped":
        ratio = torch.sqrt(rows / columns)
    else:
        ratio = torch.sqrt(torch.maximum(rows, columns) / columns)
    return p - h.lr * (h.weight_decay * p + ratio * g), ()


class Muon(FusedOptimizer, torch.optim.Muon):
    """`torch.optim.Muon`, with its arguments and state, for a whole model.

    A weight of three dimensions is a stack of matrices, such as experts. One of more is a convolution's, and is one
    matrix with a row for each output channel. A parameter group may have these further keys:

    - `use_muon=False` gives the group AdamW. Its `betas` and `eps` default to AdamW's, and the rest to Muon's.
    - `stacked` says whether the last two axes are the matrices. A `Conv1d`'s weight needs False.

    `muon_param_groups` makes the usual groups for a model.

    Args:
        max_grad_norm: Clip the gradients' global norm inside the step, and skip the step if it is not finite.
    """

    _takes_int8_state = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_grad_norm: float | None = None,
        **shared: Unpack[SharedOptions],
    ) -> None:
        defaults = {
            "lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov,
            "ns_coefficients": ns_coefficients, "eps": eps, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn,
            "max_grad_norm": max_grad_norm, "use_muon": True, "stacked": None,
        }  # fmt: skip
        super().__init__(params, defaults, shared)

    def add_param_group(self, param_group: Group) -> None:
        """As torch's. A group that holds anything but matrices must have `use_muon=False`."""
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.update(_ADAMW_DEFAULTS | param_group)
        super().add_param_group(param_group)
        added = self.param_groups.pop()
        for param in added["params"]:
            self._slots(param, added)
        self.param_groups.append(added)

    def _check(self, group: Group) -> None:
        if not group["use_muon"]:
            check_betas(_ADAMW_DEFAULTS | group)
        check_range("momentum", group["momentum"])
        check_range("eps", group["eps"])
        check_choice("adjust_lr_fn", group["adjust_lr_fn"], _ADJUSTMENTS)
        check_choice("stacked", group["stacked"], (None, True, False))
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, got {group['ns_coefficients']}")
        if not isinstance(group["ns_steps"], int) or not 0 <= group["ns_steps"] < 100:
            raise ValueError(f"ns_steps must be a whole number from 0 to 99, got {group['ns_steps']}")

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        if not group["use_muon"]:
            return MOMENT_SLOTS
        if param.dim() < 2 or param.is_complex():
            raise ValueError(
                f"Muon takes real matrices, got a {param.dtype} parameter of shape {tuple(param.shape)}: "
                "put it in a group with use_muon=False, as muon_param_groups does"
            )
        return {"momentum_buffer": Slot()}

    def _flags(self, group: Group) -> dict[str, Any]:
        if not group["use_muon"]:
            return _ADAMW_FLAGS
        a, b, c = map(float, group["ns_coefficients"])
        return {
            "nesterov": bool(group["nesterov"]), "adjust_lr_fn": group["adjust_lr_fn"], "stacked": group["stacked"],
            "iteration": Iteration((a, b, c), group["ns_steps"], float(group["eps"])),
        }  # fmt: skip

    def _numbers(self, group: Group) -> dict[str, Number]:
        own = {"momentum": group["momentum"], "rest": 1 - group["momentum"]}
        return {**beta_numbers(_ADAMW_DEFAULTS | group), **own}

    def _member(self, slot: int, param: Tensor, grad: Tensor, group: Group, flags: dict[str, Any]) -> Member:
        if group["use_muon"]:
            stacked = param.dim() == 3 if flags["stacked"] is None else flags["stacked"] and param.dim() > 2
            flags = {**flags, "stacked": stacked}
        return super()._member(slot, param, grad, group, flags)

    def _buckets(self, members: Iterable[Member]) -> list[Bucket]:
        """Buckets of matrices are kept small, since each is copied whole. Like shapes stay together."""
        matrices, irregular, others = [], [], []
        for member in members:
            target = member.tensors["target"]
            if "momentum_buffer" not in member.tensors:
                others.append(member)
            elif is_sharded(target) or matrices_in_memory(target.shape, target.stride(), member.flags.stacked):
                matrices.append(member)
            else:
                irregular.append(member)
        buckets = [*sort_into_buckets(others), *sort_into_buckets(irregular, row_major=True)]
        for part in _parts(matrices):
            buckets += sort_into_buckets(part, row_major=is_sharded(part[0].tensors["target"]))
        return buckets

    def _update(self, bucket: Bucket) -> None:
        if "momentum_buffer" not in bucket:
            bucket.update(adam, state=list(MOMENT_SLOTS), scalars=["step"])
            return
        flags = bucket.flags
        staging = staging_for(bucket, flags.stacked)
        bucket.attach("update", staging.updates)
        reading = _only(flags, "nesterov", "maximize", "saturate", "zero_nonfinite")
        bucket.update(_muon_momentum, target="update", state=["momentum_buffer"], scalars=["step"], flags=reading)
        bucket.attach("update", staging.orthogonalized(flags.iteration))
        sizes = bucket.counts([matrix_shape(shape, flags.stacked) for shape in bucket.shapes])
        writing = _only(flags, "adjust_lr_fn", "precision")
        bucket.update(_muon, grad="update", scalars=["step"], sums=sizes, flags=writing)


def _only(flags: Flags, *names: str) -> Flags:
    """Options on gradients belong to the first pass alone, and those on weights to the second."""
    return Flags(**{name: getattr(flags, name) for name in (*names, "masked", "stochastic_state")})


def _parts(members: list[Member]) -> list[list[Member]]:
    """Runs of at most one batch of values for each rank, of sharded tensors or of plain ones."""
    parts: list[list[Member]] = []
    for sharded in (False, True):
        alike = [member for member in members if is_sharded(member.tensors["target"]) == sharded]
        room = -1
        for member in sorted(alike, key=lambda member: _by_size(member.tensors["target"]), reverse=True):
            target: Any = member.tensors["target"]
            share = target.numel() // (target.device_mesh.size() if sharded else 1)
            if share > room:
                parts.append([])
                room = newton_schulz.BATCH_VALUES
            parts[-1].append(member)
            room -= share
    return parts


def _by_size(tensor: Tensor) -> tuple[int, ...]:
    return tensor.numel(), *tensor.shape
