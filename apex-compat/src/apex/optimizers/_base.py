"""What Apex's optimizers share: their state's layout, how it loads, and how a step finds its lists."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from torchweld._interop import (
    ParamGroup,
    check_betas,
    check_range,
    compute_dtype,
    is_sharded,
    placed_like,
    sharded_like,
)

Closure = Callable[[], Any] | None
MASTER = "master_param"


def refuse_amsgrad(optimizer: object, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{type(optimizer).__name__} does not support AMSGrad; torchweld.optim.Adam does")


def evaluate(closure: Closure) -> Any:
    with torch.enable_grad():
        return None if closure is None else closure()


def check_group(group: ParamGroup) -> None:
    for name in ("lr", "weight_decay"):
        check_range(name, group[name])
    if "betas" in group:
        check_betas(group)


def _wide_like(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=compute_dtype(param.dtype), requires_grad=False)


class ListOptimizer(Optimizer):
    """State is fp32 beside 16-bit parameters. It is made at a parameter's first gradient, unless a caller filled it."""

    _moments: ClassVar[Sequence[str]] = ("exp_avg", "exp_avg_sq")
    _counts_in_group: ClassVar[bool] = True
    set_grad_none = True
    capturable = False

    def __init__(self, params: Any, defaults: ParamGroup) -> None:
        super().__init__(params, defaults)
        device = next((param.device for group in self.param_groups for param in group["params"]), None)
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)

    def __getstate__(self) -> dict[str, Any]:
        """Torch's would drop the options that are attributes."""
        options = {name: value for name, value in vars(self).items() if isinstance(value, int | float | torch.dtype)}
        return {**super().__getstate__(), **options, "_dummy_overflow_buf": self._dummy_overflow_buf}

    def add_param_group(self, param_group: ParamGroup) -> None:
        if isinstance(param_group, dict):
            merged = {**self.defaults, **param_group}
            if isinstance(merged["lr"], int | float | Tensor):  # Torch names a rate that is required and missing.
                check_group(merged)
        super().add_param_group(param_group)
        self._place_counters(self.param_groups[-1])

    def _place_counters(self, group: ParamGroup) -> None:
        """A capturable group has its own rate and step count on the device, and any other counts on the host."""
        if self.capturable:
            device = next((param.device for some in (group, *self.param_groups) for param in some["params"]), None)
            group["lr"] = torch.as_tensor(group["lr"]).to(device, torch.float32, copy=True)
            if "step" in group:
                group["step"] = torch.as_tensor(group["step"]).to(device, torch.int32, copy=True).reshape(1)
        elif isinstance(group.get("step"), Tensor):
            group["step"] = int(group["step"])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _keeps_master(self, param: Tensor) -> bool:
        return False

    def _state_of(self, param: Tensor) -> dict[str, Any]:
        state = self.state[param]
        for name in self._moments:
            if state.get(name) is None:
                state[name] = _wide_like(param)
        if self._keeps_master(param) and MASTER not in state:
            state[MASTER] = param.detach().float()
        return state

    def _with_gradients(self, group: ParamGroup) -> list[Tensor]:
        params = [param for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param in params):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        return params

    def _stepping(self) -> list[tuple[ParamGroup, list[Tensor]]]:
        """Each group with its parameters that have gradients, all checked before any is changed."""
        return [(group, self._with_gradients(group)) for group in self.param_groups]

    def _columns(self, params: Sequence[Tensor], grads: Sequence[Any] | None = None) -> dict[str, Sequence[Tensor]]:
        states = list(map(self._state_of, params))
        grads = [placed_like(param.grad, param) for param in params] if grads is None else grads
        columns = {name: [state[name] for state in states] for name in self._moments}
        return {"target": params, "grad": grads, **columns}

    def _columns_by_precision(
        self, params: Sequence[Tensor], grads: Sequence[Tensor] | None = None
    ) -> Iterator[dict[str, Sequence[Tensor]]]:
        """The parameters with masters, and then the others."""
        mastered = list(map(self._keeps_master, params))
        for has_masters in sorted(set(mastered), reverse=True):
            chosen = mastered if has_masters else list(map(operator.not_, mastered))
            some = list(itertools.compress(params, chosen))
            columns = self._columns(some, grads and list(itertools.compress(grads, chosen)))
            yield columns | ({"master": [self.state[param][MASTER] for param in some]} if has_masters else {})

    def _count_step(self, group: ParamGroup, skip: Tensor | None = None) -> None:
        if not self.capturable:
            group["step"] = group.get("step", 0) + 1
            return
        if not isinstance(group.get("step"), Tensor):
            group.setdefault("step", 0)
            group["step"] = self._dummy_overflow_buf.new_full((1,), group["step"])
        group["step"] += 1 if skip is None else (skip == 0).to(group["step"].device)

    def _scaling(self, scaler: Any) -> tuple[Tensor | float, Tensor | None]:
        """The factor that unscales the gradients, and whether to skip the step. `GradScaler` has two ways to tell."""
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scaler is not None and scaler.is_enabled():
            record = scaler._per_optimizer_states[id(self)]
            if record["stage"] is not OptState.UNSCALED:
                scale = scaler._get_scale_async()
                scaler._check_inf_per_device(self)
            flags = [flag.to(self._dummy_overflow_buf.device) for flag in record["found_inf_per_device"].values()]
            found_inf = sum(flags[1:], flags[0]) if flags else None
        if found_inf is not None:
            self._dummy_overflow_buf.copy_(found_inf != 0)
        return 1.0 if scale is None else scale.reciprocal(), None if found_inf is None else self._dummy_overflow_buf

    def _restored(self, key: Any, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        state = {name: value for name, value in saved.items() if value is not None}
        if self._counts_in_group:
            state.pop("step", None)
        if state and (missing := set(self._moments) - state.keys()):
            raise ValueError(f"the state of parameter {key} lacks {sorted(missing)}: is it another optimizer's?")
        for name in state.keys() & {*self._moments, MASTER}:
            value = state[name]
            if value.shape != param.shape:
                raise ValueError(f"{name} of parameter {key} must be {tuple(param.shape)}, got {tuple(value.shape)}")
            whole = is_sharded(param) and not is_sharded(value)
            state[name] = _wide_like(param).copy_(sharded_like(value.to(param.device), param) if whole else value)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes Apex's state of any year, and that of torch's twin. Torch's method would round it to 16 bits."""
        restored: dict[Tensor, dict[str, Any]] = {}

        @torch.no_grad()
        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [
                [len(group["params"]) for group in groups] for groups in (saved["param_groups"], self.param_groups)
            ]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the state dict has parameter groups of sizes {sizes[0]}, the optimizer {sizes[1]}")
            groups = []
            for live, group in zip(self.param_groups, saved["param_groups"], strict=True):
                entries = [saved["state"].get(key, {}) for key in group["params"]]
                groups.append({**self.defaults, **copy.deepcopy(group)})
                counts = [int(entry["step"]) for entry in entries if "step" in entry]
                if self._counts_in_group and counts and "step" not in group:
                    groups[-1]["step"] = max(counts)
                for key, param, entry in zip(group["params"], live["params"], entries, strict=True):
                    if state := self._restored(key, param, entry):
                        restored[param] = state
            return {"state": {}, "param_groups": groups}

        def put_state(_: Optimizer) -> None:
            self.state.update(restored)
            for group in self.param_groups:
                self._place_counters(group)

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)
