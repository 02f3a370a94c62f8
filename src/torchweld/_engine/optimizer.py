"""The base of every optimizer: all of a step except the update rule."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypedDict

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchweld._core.backend import requested_backend
from torchweld._core.checks import check_choice
from torchweld._core.sharding import is_sharded, placed_like
from torchweld._engine import observers
from torchweld._engine import state as states
from torchweld._engine.amp import UnscalesInStep
from torchweld._engine.bucket import Bucket, Controls, Member, sort_into_buckets, total
from torchweld._engine.masking import Masks
from torchweld._engine.plan import Plan
from torchweld._engine.rule import PRECISIONS, Flags, square_gradient
from torchweld._engine.settings import Group, Number, Settings
from torchweld._engine.state import Slot

_GRAD = operator.attrgetter("grad")


class SharedOptions(TypedDict, total=False):
    """Keywords that every optimizer takes, for all its parameters or per group."""

    precision: str | None
    """How 16-bit parameters keep small updates: "master", "remainder" or "stochastic". By default they do not."""
    state_dtype: torch.dtype | None
    """The dtype of the moments: `torch.float32`, `torch.bfloat16` or, except in Adagrad, Adafactor and NovoGrad,
    `torch.int8`."""
    saturate: float | None
    """Clamp each unscaled gradient element to this magnitude."""
    zero_nonfinite: bool
    """Read infinite and NaN gradient elements as zero."""


SHARED_DEFAULTS = {"precision": None, "state_dtype": None, "saturate": None, "zero_nonfinite": False}


def check_range(name: str, value: Number, below: float = float("inf")) -> None:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
    if not 0 <= value < below:
        limit = "finite" if below == float("inf") else f"below {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, got {value}")


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise ValueError(f"{name} must be positive or None, got {value}")


def _count_step(p: Any, g: Any, state: Any, t: Any, h: Any, on: Any) -> tuple[Any, Any]:
    return p + 1, ()


class FusedOptimizer(Optimizer):
    """A subclass gives `_check`, `_slots`, `_flags`, `_numbers` and `_update`.

    Attributes:
        grad_norm: The gradients' global norm in the last step, unscaled and before clipping; None if not needed.
    """

    _step_supports_amp_scaling = UnscalesInStep()
    _takes_scale = True  # Its step can unscale the gradients, and skip itself, with no host sync.
    _takes_sparse_gradients: ClassVar[bool] = False
    _takes_int8_state: ClassVar[bool] = False
    _needs_row_major: ClassVar[bool] = False
    _masks_in_its_pass: ClassVar[bool] = True
    _finds_overflow_itself: ClassVar[bool] = True
    _attached_masks: Sequence[Masks] = ()
    _in_backward = False  # It takes the gradients during backward, and leaves the parameters none.
    _decay_is_external = False  # Set for a step by LARC, which folds the decay into the gradients.
    _finds_overflow = False  # Set by our GradScaler in place of its own pass over the gradients.
    _skipped: Tensor | None = None
    grad_norm: Tensor | None = None

    def __init__(self, params: Any, defaults: Group, shared: SharedOptions) -> None:
        if unknown := shared.keys() - SHARED_DEFAULTS.keys():
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        defaults = {**defaults, **SHARED_DEFAULTS, **shared}
        self._check_group(defaults)
        self._reset()
        Optimizer.__init__(self, params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        self._reset()

    def _reset(self) -> None:
        """Forgets all that is derived from the groups and the state."""
        self._plan, self._settings = Plan(), Settings()

    def _check(self, group: Group) -> None:
        """Raises on a bad hyperparameter."""

    def _slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        """The state that the rule keeps for this parameter."""
        return {}

    def _flags(self, group: Group) -> dict[str, Any]:
        """The rule's `on`: options that choose its code."""
        return {}

    def _numbers(self, group: Group) -> dict[str, Number]:
        """The rule's `h`: values that may change on any step."""
        raise NotImplementedError

    def _update(self, bucket: Bucket) -> None:
        raise NotImplementedError

    def _check_group(self, group: Group) -> None:
        for name in ("lr", "weight_decay"):
            check_range(name, group[name])
        check_positive("max_grad_norm", group["max_grad_norm"])
        check_positive("saturate", group["saturate"])
        check_choice("precision", group["precision"], PRECISIONS)
        check_choice("state_dtype", group["state_dtype"], (None, torch.float32, torch.bfloat16, torch.int8))
        if group["state_dtype"] == torch.int8 and not self._takes_int8_state:
            raise ValueError(f"{type(self).__name__} has no state_dtype=torch.int8; Adam, LAMB, SGD and Muon have")
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported: use torch.optim to differentiate through a step")
        self._check(group)
        self._flags(group)

    def add_param_group(self, param_group: Group) -> None:
        """As torch's, but the group's options are checked first."""
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        Optimizer.add_param_group(self, param_group)

    def _target(self, param: Tensor) -> Tensor:
        """What a step writes for this parameter, and what its state is shaped like."""
        return param

    def _mask(self, param: Tensor, masks: Masks) -> Tensor:
        """The part of the parameter's mask that goes with this rank's part of `_target`."""
        return masks.of(param)

    def _all_slots(self, param: Tensor, group: Group) -> dict[str, Slot]:
        return states.all_slots(param, group, self._slots(param, group))

    def _complete_state(self, param: Tensor, group: Group) -> dict[str, Tensor]:
        target, state = self._target(param), self.state[param]
        slots = self._all_slots(target, group)
        states.complete_state(state, target, slots)
        return {name: state[name] for name in states.stored_names(slots)}

    def state_dict(self) -> dict[str, Any]:
        """As torch's. 8-bit moments come as bf16 copies, from which they load bit for bit.

        In a process group, the remainders of `precision="remainder"` are int32 copies.
        """
        with self.register_state_dict_post_hook(lambda _, saved: states.with_plain_moments(saved), prepend=True):
            return states.sendable(Optimizer.state_dict(self))

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but the whole dict is checked first, and state keeps its own dtype."""
        restored: dict[Tensor, dict[str, Any]] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            with torch.no_grad():
                groups, state = states.restore(saved, self.param_groups, self._target, self._all_slots)
            for group in groups:
                self._check_group(group)
            restored.update(state)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            Optimizer.load_state_dict(self, state_dict)

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. The gradients are only read."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        self.grad_norm = self._skipped = None
        limit = self._max_grad_norm()
        params, grads, present = self._gather()
        if not params:
            return
        flags = [self._group_flags(group) for group in self.param_groups]
        sizes = [len(group["params"]) for group in self.param_groups]
        structure = flags, present, sizes, [masks.version for masks in self._attached_masks], requested_backend()
        buckets = self._plan.reuse(params, grads, self.state, structure)
        if buckets is None:
            grads = self._conform(params, grads)
            buckets = self._plan.renew(params, grads, self.state, structure, lambda: self._sort(grads, present, flags))
        self._refresh_settings()
        controls = Controls(self._settings.names, self._settings.table)
        for bucket in buckets:
            bucket.controls = controls
        self._control(controls, buckets, limit)
        for bucket in buckets:
            if "step" in bucket:
                bucket.update(_count_step, target="step", grad="step")
            self._update(bucket)
        torch.autograd.graph.increment_version(self._written(params, grads))

    def _written(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        return params

    def _max_grad_norm(self) -> float | None:
        limits = {group["max_grad_norm"] for group in self.param_groups}
        if len(limits) > 1:
            raise ValueError(f"max_grad_norm limits one norm over all groups, so they must agree on it, got {limits}")
        return limits.pop()

    def _params(self) -> list[Tensor]:
        return list(itertools.chain.from_iterable(group["params"] for group in self.param_groups))

    def _gradients(self, params: list[Tensor]) -> list[Any]:
        return list(map(_GRAD, params))

    def _gather(self) -> tuple[list[Tensor], list[Tensor], list[bool]]:
        """The parameters that have gradients, those gradients, and for every parameter whether it has one."""
        params = self._params()
        grads = self._gradients(params)
        present = list(map(operator.is_not, grads, itertools.repeat(None)))
        if not all(present):
            params, grads = list(itertools.compress(params, present)), list(itertools.compress(grads, present))
        return params, grads, present

    def _conform(self, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
        """The gradients, dense and sharded as their parameters are."""
        if any(grad.layout != torch.strided for grad in grads):
            if not self._takes_sparse_gradients:
                raise RuntimeError(f"{type(self).__name__} does not take sparse gradients; SGD and Adagrad do")
            grads = [grad.to_dense() for grad in grads]
        return list(map(placed_like, grads, params))

    def _group_flags(self, group: Group) -> dict[str, Any]:
        shared = {name: group[name] for name in SHARED_DEFAULTS}
        return {**shared, "maximize": bool(group.get("maximize")), **self._flags(group)}

    def _launch_options(self) -> Any:
        """All in the groups that a captured step has built in. The rest reaches its kernels through a table."""
        values = (value for group in self.param_groups for name, value in group.items() if name != "params")
        parts = (part for value in values for part in (value if isinstance(value, (tuple, list)) else (value,)))
        tensors = [id(part) for part in parts if isinstance(part, Tensor)]
        return list(map(self._group_flags, self.param_groups)), self._max_grad_norm(), tensors

    def _refresh_settings(self) -> None:
        numbers = self._numbers_without_decay if self._decay_is_external else self._numbers
        changed = self._settings.refresh(self.param_groups, numbers)
        for observer in observers.ACTIVE:
            observer.note_numbers(self, numbers, changed)

    def _numbers_without_decay(self, group: Group) -> dict[str, Number]:
        return self._numbers({**group, "weight_decay": 0.0})

    def _sort(self, grads: Sequence[Tensor], present: Sequence[bool], flags: Sequence[dict[str, Any]]) -> list[Bucket]:
        everyone = ((row, param) for row, group in enumerate(self.param_groups) for param in group["params"])
        members: dict[int, Member] = {}  # By id, so that a parameter listed twice is updated once.
        for slot, (identity, (row, param)) in enumerate(itertools.compress(enumerate(everyone), present)):
            grad, target = grads[slot], self._target(param)
            if grad.shape != target.shape or grad.device != target.device or is_sharded(grad) != is_sharded(target):
                raise ValueError(
                    f"parameter {identity} is {tuple(param.shape)} on {param.device}, "
                    f"but its gradient is {tuple(grad.shape)} on {grad.device}"
                )
            member = self._member(slot, param, grad, self.param_groups[row], flags[row])
            members.setdefault(id(param), member._replace(row=row, identity=identity))
        return self._buckets(members.values())

    def _buckets(self, members: Iterable[Member]) -> list[Bucket]:
        return sort_into_buckets(members, self._needs_row_major)

    def _member(self, slot: int, param: Tensor, grad: Tensor, group: Group, flags: dict[str, Any]) -> Member:
        state = self._complete_state(param, group)
        tensors = {name: state[name] for name, slot in self._all_slots(param, group).items() if slot.shape is None}
        extras = {name: value for name, value in state.items() if name not in tensors}
        precision = states.precision_of(param, group)
        # Rounded to nearest, a bf16 second moment never decays. Plain torch lives with that; any option lifts it.
        stochastic_state = precision is not None or group["state_dtype"] is not None
        flags = {**flags, "precision": precision, "stochastic_state": stochastic_state}
        del flags["state_dtype"]
        for masks in self._attached_masks if self._masks_in_its_pass else ():
            if param in masks:
                tensors["mask"], flags["masked"] = self._mask(param, masks), True
        return Member(slot, {"target": self._target(param), "grad": grad, **tensors}, extras, Flags(**flags))

    def _control(self, controls: Controls, buckets: Sequence[Bucket], limit: float | None) -> None:
        """Works out, on the device, what the gradients are multiplied by and whether the step is skipped."""
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            controls.unscale = scale.reshape(()).reciprocal()
        if not isinstance(skip, Tensor):
            skip = None
        if limit is not None or self._finds_overflow:
            norm = self.grad_norm = total(
                [bucket.measure(square_gradient, flags=_reading(bucket)) for bucket in buckets]
            ).sqrt()
            broken = norm * 0 != 0
            skip = broken if skip is None else broken | (skip.to(norm.device) != 0)
            if limit is not None:
                controls.clip = (limit / (norm + 1e-6)).clamp_(max=1.0)
        controls.skip = self._skipped = None if skip is None else skip.reshape(())


def _reading(bucket: Bucket) -> Flags:
    """The flags that bear on a gradient's norm, so that one compiled kernel serves every optimizer."""
    return Flags(**{name: getattr(bucket.flags, name) for name in ("saturate", "zero_nonfinite", "masked")})
