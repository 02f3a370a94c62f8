"""An optimizer's per-parameter state: what it holds, how it is made, and how a saved one is checked and restored."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.collectives import has_ranks
from torchweld._core.sharding import filled, is_sharded, local, placement_of, sharded_like
from torchweld._engine.settings import Group
from torchweld._engine.tables import capturing

_NARROW_DTYPES = (torch.float16, torch.bfloat16)


class Slot(NamedTuple):
    """One tensor of state. Without a shape it is a moment: like its parameter, and in the group's `state_dtype`."""

    shape: tuple[int, ...] | None = None
    value: float = 0.0
    dtype: torch.dtype | None = None
    reduced: int = -1  # With a shape of one or more dimensions: the parameter's axis that it averages over.


def precision_of(param: Tensor, group: Group) -> str | None:
    precision = group["precision"] if param.dtype in _NARROW_DTYPES else None
    if precision == "remainder" and param.dtype != torch.bfloat16:
        raise ValueError(f"precision='remainder' needs bfloat16 parameters, got {param.dtype}; use 'master'")
    return precision


def _moment_dtype(param: Tensor, group: Group) -> torch.dtype:
    if param.dtype == torch.float64 or param.is_complex():
        return param.dtype
    if group["state_dtype"] is not None:
        return group["state_dtype"]
    # Squared gradients underflow in fp16.
    narrow = param.dtype == torch.bfloat16 and group["precision"] in (None, "stochastic")
    return torch.bfloat16 if narrow else torch.float32


def all_slots(param: Tensor, group: Group, slots: dict[str, Slot]) -> dict[str, Slot]:
    """The rule's slots, with their dtypes, between the step count and the weight's low bits."""
    wide = torch.float64 if param.dtype in (torch.float64, torch.complex128) else torch.float32
    complete = {"step": Slot((), 0.0, torch.float32)}
    for name, slot in slots.items():
        complete[name] = slot._replace(dtype=_moment_dtype(param, group) if slot.shape is None else wide)
    if (precision := precision_of(param, group)) in ("master", "remainder"):
        complete[precision] = Slot(None, 0.0, torch.float32 if precision == "master" else torch.int16)
    return complete


def _new(param: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    if slot.shape is None:
        value = complex(slot.value, slot.value) if dtype.is_complex else slot.value
        return torch.full_like(param, value, dtype=dtype, requires_grad=False)
    return filled(param, slot.shape, slot.reduced, slot.value, dtype)


def _restored(name: str, value: Any, param: Tensor, slot: Slot) -> Tensor:
    """A copy of `value` on the parameter's device and in its layout. Moments keep their dtype and bits."""
    assert slot.dtype is not None
    if name == "step" and isinstance(value, int | float):
        value = torch.tensor(float(value))
    if not isinstance(value, Tensor):
        raise ValueError(f"state {name!r} must be a tensor, got {type(value).__name__}")
    if name == "step" and value.numel() == 1:
        value = local(value).reshape(())
    shape = tuple(param.shape) if slot.shape is None else slot.shape
    if value.shape != shape:
        raise ValueError(f"state {name!r} must have shape {shape} for its parameter, got {tuple(value.shape)}")
    widened = name == "remainder" and value.dtype == torch.int32  # By `sendable`.
    if name in ("master", "remainder") and value.dtype != slot.dtype and not widened:
        raise ValueError(f"state {name!r} must be {slot.dtype}, got {value.dtype}")
    keeps_dtype = slot.shape is None and {value.dtype, slot.dtype} <= {torch.float32, *_NARROW_DTYPES}
    copy: Any = _new(param, slot, value.dtype if keeps_dtype else slot.dtype)
    if is_sharded(copy) and not is_sharded(value):
        value = sharded_like(value.to(param.device), copy)
    return copy.copy_(value.to_dense() if value.is_sparse else value)


def _in_order(value: Any, param: Tensor, slot: Slot) -> bool:
    if not isinstance(value, Tensor) or value.device != param.device or value.is_sparse:
        return False
    if slot.shape is None:
        return value.shape == param.shape and placement_of(value) == placement_of(param)
    if slot.shape and placement_of(value) != placement_of(param, slot.reduced):
        return False
    return value.shape == slot.shape and value.dtype == slot.dtype and value.is_contiguous()


def complete_state(state: dict[str, Any], param: Tensor, slots: dict[str, Slot]) -> None:
    """Makes what is missing, and brings along what a moved parameter left behind."""
    for name, slot in slots.items():
        value = state.get(name)
        if _in_order(value, param, slot):
            continue
        if capturing():
            raise RuntimeError("take one optimizer step before capturing one in a CUDA graph")
        assert slot.dtype is not None
        state[name] = _new(param, slot, slot.dtype) if value is None else _restored(name, value, param, slot)
        if name == "master" and value is None:
            state[name].copy_(param)


def sendable(saved: dict[str, Any]) -> dict[str, Any]:
    """A state dict that ranks can gather and broadcast. No backend moves int16, so remainders become int32.

    Their values stay the same, so a distributed checkpoint of either dtype loads into the other.
    """
    if not has_ranks():
        return saved
    state = {
        key: {**entry, "remainder": entry["remainder"].int()} if "remainder" in entry else entry
        for key, entry in saved["state"].items()
    }
    return {**saved, "state": state}


def restore(
    saved: dict[str, Any],
    groups: list[Group],
    target_of: Callable[[Tensor], Tensor],
    slots_of: Callable[[Tensor, Group], dict[str, Slot]],
) -> tuple[list[Group], dict[Tensor, dict[str, Any]]]:
    """The groups and state of a state dict, fitted to the live `groups`. Nothing live is touched."""
    if not isinstance(saved, dict) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer's state dict must have the keys 'state' and 'param_groups'")
    sizes, saved_sizes = ([len(group["params"]) for group in some] for some in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(f"the state dict has parameter groups of sizes {saved_sizes}, the optimizer {sizes}")
    merged = [{**group, **saved_group} for group, saved_group in zip(groups, saved["param_groups"], strict=True)]
    state = {}
    pairs = (zip(itertools.repeat(new), old["params"], new["params"]) for old, new in zip(groups, merged, strict=True))
    for group, param, key in itertools.chain.from_iterable(pairs):
        entry = {name: value for name, value in saved["state"].get(key, {}).items() if value is not None}
        if not entry:
            continue
        target = target_of(param)
        slots = slots_of(target, group)
        if missing := slots.keys() - entry.keys() - {"step", "master", "remainder", "max_exp_avg_sq"}:
            raise ValueError(f"the state of parameter {key} lacks {sorted(missing)}: is it another optimizer's?")
        entry.setdefault("step", 1)  # torch's SGD counts no steps, and has a buffer only after its first.
        try:
            state[param] = entry | {
                name: _restored(name, entry[name], target, slots[name]) for name in slots if name in entry
            }
        except ValueError as error:
            raise ValueError(f"parameter {key}: {error}") from None
    return merged, state
