"""What the two sharded optimizers share. A sharded optimizer of torchweld's does the work behind Apex's groups."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from apex.contrib.optimizers._flat_shards import FlatLayout, whole_from_flat
from apex.optimizers._base import Closure, check_group, evaluate
from torchweld import distributed
from torchweld._interop import Bucket, Controls, ParamGroup, join_weight, local, stacked_over_ranks, truncate
from torchweld.optim import multi_tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Driven:
    """The adapter works out the gradients' factor and whether to skip, since its callers ask for the norm first."""

    gain: Tensor | None = None
    skip: Tensor | None = None

    def _control(self, controls: Controls, buckets: Sequence[Bucket], limit: float | None) -> None:
        controls.unscale, controls.skip = self.gain, self.skip


class DrivenAdam(_Driven, distributed.ShardedAdam):  # type: ignore[misc]
    pass


class DrivenLAMB(_Driven, distributed.ShardedLAMB):  # type: ignore[misc]
    pass


class ShardedOptimizer(Optimizer):
    _step_supports_amp_scaling = True
    _inner: Any
    _flat_layout = FlatLayout()

    def __init__(
        self, params: Any, defaults: ParamGroup, build: Callable[[list[ParamGroup]], Any], averages: bool = True
    ) -> None:
        super().__init__(params, defaults)
        self._inner = build([{"params": group["params"]} for group in self.param_groups])
        self._reducer = self._inner._reducer
        self._sum_factor = 1 if averages else self._reducer.mesh.size()
        self._device = next(self.parameters()).device
        self._overflow_buf = torch.zeros(1, dtype=torch.int32, device=self._device)
        self._forget_step()

    def _forget_step(self) -> None:
        self._inverse_scale: Tensor | None = None
        self._clipping: tuple[float, Tensor] | None = None  # The limit, and the norm before unscaling.
        self._whole_norm: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(f"{type(self).__name__} cannot be copied or pickled: save its state_dict()")

    def add_param_group(self, param_group: ParamGroup) -> None:
        check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        if hasattr(self, "_inner"):
            self._inner.add_param_group({"params": self.param_groups[-1]["params"]})

    def parameters(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Backward takes the gradients away, so there are none to keep as zeros."""
        self._inner.zero_grad()
        self._forget_step()

    @contextlib.contextmanager
    def no_sync(self, greedy_grad_copy: bool = False) -> Iterator[None]:
        with self._inner.no_sync():
            yield

    @torch.no_grad()
    def _scaled_norm(self, parameters: Iterable[Tensor] | None = None, norm_type: float = 2.0) -> Tensor:
        """It finishes the reduction. Every rank must call it."""
        grads = {param: grad for param, grad in self._inner._reduce().items() if grad is not None}
        chosen = grads.values() if parameters is None else [grads[param] for param in parameters if param in grads]
        return multi_tensor.norm(list(chosen), float(norm_type)).to(self._device) * self._sum_factor

    def _numbers(self, group: ParamGroup) -> ParamGroup:
        return {name: group[name] for name in self.defaults.keys() - {"max_grad_norm"}}

    @torch._disable_dynamo
    def _take_step(self, closure: Closure, scaler: Any, always_checks: bool = False) -> Any:
        loss, record = evaluate(closure), None
        if scaler is not None and scaler.is_enabled():
            record = scaler._per_optimizer_states[id(self)]
            if record["stage"] is OptState.UNSCALED:
                raise RuntimeError("GradScaler.unscale_ cannot reach sharded gradients: call unscale_grads instead")
            if self._inverse_scale is None:
                self._inverse_scale = scaler._get_scale_async().reciprocal()
        unscale = (
            torch.ones((), device=self._device) if self._inverse_scale is None else self._inverse_scale.reshape(())
        )
        gain, skip = unscale * self._sum_factor, None
        if self._clipping is not None:
            gain = gain * (self._clipping[0] / (self._clipping[1] * unscale + 1e-6)).clamp(max=1.0)
        if record is not None or always_checks:
            skip = (self._scaled_norm() if self._whole_norm is None else self._whole_norm) * 0 != 0
            self._overflow_buf.copy_(skip)
            if record is not None:
                record["found_inf_per_device"] = {self._device: skip.float()}
        for inner, group in zip(self._inner.param_groups, self.param_groups, strict=True):
            inner.update(self._numbers(group))
        self._inner.gain, self._inner.skip = gain, skip
        self._inner.step()
        self._forget_step()
        return loss

    @torch.no_grad()
    def _whole_state(self, param: Tensor) -> dict[str, Tensor]:
        names = self._inner.state.get(param, {}).keys() & {*_MOMENTS, "master", "remainder"}
        state = {name: self._whole(self._inner.state[param][name]) for name in sorted(names)}
        precision = next(iter(names - set(_MOMENTS)), None)
        weight = join_weight(param.detach(), state.get(precision or ""), precision)
        moments = {name: state[name] if name in state else torch.zeros_like(weight) for name in _MOMENTS}
        return {name: value.to("cpu", copy=True) for name, value in {"param": weight, **moments}.items()}

    def _whole(self, shard: Tensor) -> Tensor:
        """As bytes, since no backend sends 16-bit integers. Torch's `full_tensor` crashes on a GPU over gloo."""
        mesh, own = self._reducer.mesh, local(shard)
        if shard.dim() == 0:
            return own
        ranks = mesh.size(mesh.ndim - 1)
        rows = own.new_zeros(-(-len(shard) // ranks), *shard.shape[1:])
        rows[: len(own)] = own
        stacked = stacked_over_ranks(rows.flatten().view(torch.uint8), mesh.get_group(mesh.ndim - 1))
        return stacked.flatten().view(rows.dtype).view(ranks * len(rows), *shard.shape[1:])[: len(shard)]

    def _steps_taken(self) -> Tensor:
        """On the device, with no sync. Skipped steps do not count."""
        counts = [state["step"] for state in self._inner.state.values() if state]
        return torch.stack([torch.zeros((), device=self._device), *counts]).max().int().reshape(1)

    def state_dict(self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None) -> dict[str, Any]:
        """Apex's format 2: whole tensors on the CPU, for any count of ranks. Every rank must call it, and gets it."""
        if state_dict_format not in (None, 2) or gather_on_root is False:
            raise NotImplementedError("only format 2 is written, which holds whole tensors")
        step = int(self._steps_taken())
        state: dict[Any, Any] = {"step": step, **dict(enumerate(map(self._whole_state, self.parameters())))}
        return {"state": state, "param_groups": super().state_dict()["param_groups"], "format": 2}

    def _entry(self, key: Any, param: Tensor, saved: dict[str, Any], step: int) -> dict[str, Any]:
        """The inner optimizer's state, with the weight in the parameter's dtype under "param"."""
        entry, weight = {"step": step, **{name: saved[name] for name in _MOMENTS}}, saved.get("param")
        if weight is None:
            return entry
        if weight.shape != param.shape:
            raise ValueError(f"parameter {key} has shape {tuple(param.shape)}, but {tuple(weight.shape)} in the state")
        precision = self._inner.defaults["precision"] if param.itemsize == 2 else None
        if precision == "remainder":
            weight = weight.float()
            high = truncate(weight, 0x8000, torch.bfloat16)
            return entry | {"param": high, "remainder": weight.view(torch.int32).short()}
        return entry | {"param": weight} | ({"master": weight.float()} if precision else {})

    def _groups_and_state(self, state_dict: dict[str, Any]) -> tuple[list[ParamGroup], dict[Any, Any]]:
        """As format 2 has them."""
        if "fp32_p" in state_dict:
            whole = whole_from_flat(state_dict, list(self.parameters()), self._flat_layout)
            return Optimizer.state_dict(self)["param_groups"], whole
        if {"state", "param_groups"} <= state_dict.keys() and state_dict.get("format", 2) == 2:
            groups, state = state_dict["param_groups"], state_dict["state"]
            if "step" in state and "buckets" not in state:
                return groups, state
            if all(isinstance(entry, dict) and entry.keys() <= {"step"} for entry in state.values()):
                warnings.warn("Apex of 2020 saved no moments: they and the step count start again", stacklevel=2)
                return groups, {}
        raise ValueError(f"this is no state of Apex's {type(self).__name__}: it has the keys {list(state_dict)}")

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It also writes the saved weights to the model. For shards, every rank must call it."""
        groups, saved = self._groups_and_state(state_dict)
        keys = [key for group in groups for key in group["params"]]
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("the state dict's parameter groups do not have the sizes of this optimizer's")
        params = {key: param for key, param in zip(keys, self.parameters(), strict=True) if key in saved}
        state = {key: self._entry(key, param, saved[key], int(saved["step"])) for key, param in params.items()}
        weights = {params[key]: entry.pop("param") for key, entry in state.items() if "param" in entry}
        self._inner.load_state_dict({"state": state, "param_groups": [{"params": group["params"]} for group in groups]})
        for live, group in zip(self.param_groups, groups, strict=True):
            live.update({name: value for name, value in group.items() if name != "params"})
        for param, weight in weights.items():
            param.copy_(weight)
