"""An optimizer's per-parameter state: what it holds, how it is made, and how a saved one is checked and restored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld._core.collectives import has_ranks
from torchweld._core.sharding import filled, is_sharded, local, placement_of, sharded_like
from torchweld._engine.quantization import CODE_DTYPES, SCALE_DTYPE, dequantize, group_count, quantize, scale_name
from torchweld._engine.settings import Group
from torchweld._engine.tables import capturing

_NARROW_DTYPES = (torch.float16, torch.bfloat16)


class Slot(NamedTuple):
    """One tensor of state. Without a shape it is a moment: like its parameter, and in the group's `state_dtype`."""

    shape: tuple[int, ...] | None = None
    value: float = 0.0
    dtype: torch.dtype | None = None
    reduced: int = -1  # With a shape of one or more dimensions: the parameter's axis that it averages over.
    signed: bool = True  # False for a moment that is never negative, whose 8-bit codes need no sign.


def precision_of(param: Tensor, group: Group) -> str | None:
    precision = group["precision"] if param.dtype in _NARROW_DTYPES else None
    if precision == "remainder" and param.dtype != torch.bfloat16:
        raise ValueError(f"precision='remainder' needs bfloat16 parameters, got {param.dtype}; use 'master'")
    return precision


def _moment_dtype(param: Tensor, group: Group, slot: Slot) -> torch.dtype:
    if param.dtype == torch.float64 or param.is_complex():
        return param.dtype
    if group["state_dtype"] == torch.int8 and not slot.signed:
        return torch.uint8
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
        complete[name] = slot._replace(dtype=_moment_dtype(param, group, slot) if slot.shape is None else wide)
    if (precision := precision_of(param, group)) in ("master", "remainder"):
        complete[precision] = Slot(None, 0.0, torch.float32 if precision == "master" else torch.int16)
    return complete


def stored_names(slots: dict[str, Slot]) -> list[str]:
    """The slots, and the scales of those that are 8-bit."""
    return [*slots, *(scale_name(name) for name, slot in slots.items() if slot.dtype in CODE_DTYPES)]


def _is_quantized(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in CODE_DTYPES


def _plain_moment(state: dict[str, Any], name: str) -> Any:
    """The value itself, or 8-bit codes read out in bf16 and sharded as they are."""
    codes = state.get(name)
    if not _is_quantized(codes) or scale_name(name) not in state:
        return codes
    assert codes is not None
    moment = torch.empty_like(codes, dtype=torch.bfloat16)
    local(moment).copy_(dequantize(local(codes), state[scale_name(name)].to(codes.device)))
    return moment


def _plain_entry(entry: dict[str, Any]) -> dict[str, Any]:
    scales = {scale_name(name) for name, value in entry.items() if _is_quantized(value)}
    return {name: _plain_moment(entry, name) for name in entry if name not in scales} if scales else entry


def with_plain_moments(saved: dict[str, Any]) -> dict[str, Any]:
    """A state dict with no codes and scales, whose groups of values depend on the layout and on the sharding."""
    return {**saved, "state": {key: _plain_entry(entry) for key, entry in saved["state"].items()}}


def _new(param: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
    if slot.shape is None:
        value = complex(slot.value, slot.value) if dtype.is_complex else slot.value
        return torch.full_like(param, value, dtype=dtype, requires_grad=False)
    return filled(param, slot.shape, slot.reduced, slot.value, dtype)


def _made(name: str, value: Any, param: Tensor, slot: Slot, keeps_dtype: bool = True) -> dict[str, Tensor]:
    """The slot's tensors, which are new if `value` is None."""
    assert slot.dtype is not None
    if slot.dtype not in CODE_DTYPES:
        fresh = value is None
        return {name: _new(param, slot, slot.dtype) if fresh else _restored(name, value, param, slot, keeps_dtype)}
    codes = _new(param, slot, slot.dtype)
    own = local(codes)
    scales = own.new_zeros(group_count(own.numel()), dtype=SCALE_DTYPE)
    if value is not None:
        moment = _restored(name, value, param, slot._replace(dtype=torch.float32), keeps_dtype)
        values, scales = quantize(local(moment), own)
        own.copy_(values)
    return {name: codes, scale_name(name): scales}


def _restored(name: str, value: Any, param: Tensor, slot: Slot, keeps_dtype: bool) -> Tensor:
    """A copy of `value` on the parameter's device and in its layout. Moments may keep their dtype and bits."""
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
    if _is_quantized(value):
        raise ValueError(f"state {name!r} holds 8-bit codes without their scales: save the optimizer's state_dict()")
    keeps_dtype &= slot.shape is None and {value.dtype, slot.dtype} <= {torch.float32, *_NARROW_DTYPES}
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


def _scales_in_order(state: dict[str, Any], name: str, slot: Slot) -> bool:
    codes, scales = local(state[name]), state.get(scale_name(name))
    if slot.dtype not in CODE_DTYPES:
        return codes.dtype not in CODE_DTYPES
    expected = codes.device, SCALE_DTYPE, (group_count(codes.numel()),)
    return codes.dtype == slot.dtype and scales is not None and (scales.device, scales.dtype, scales.shape) == expected


def complete_state(state: dict[str, Any], param: Tensor, slots: dict[str, Slot]) -> None:
    """Makes what is missing, and brings along what a moved parameter left behind."""
    for name, slot in slots.items():
        value = state.get(name)
        if _in_order(value, param, slot) and _scales_in_order(state, name, slot):
            continue
        if capturing():
            raise RuntimeError("take one optimizer step before capturing one in a CUDA graph")
        made = _made(name, _plain_moment(state, name), param, slot, keeps_dtype=not _is_quantized(value))
        state.pop(scale_name(name), None)
        state.update(made)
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
    merged: list[Group] = []
    work: list[tuple[Group, bool, Tensor, Any]] = []
    for live, saved_group in zip(groups, saved["param_groups"], strict=True):
        group = {**live, **saved_group}
        # Whether moments are 8-bit is the loading optimizer's choice, since a state dict holds plain ones either way.
        if converts := torch.int8 in (live["state_dtype"], group["state_dtype"]):
            group["state_dtype"] = live["state_dtype"]
        merged.append(group)
        work += [(group, converts, *pair) for pair in zip(live["params"], group["params"], strict=True)]
    state = {}
    for group, converts, param, key in work:
        entry = {name: value for name, value in _plain_entry(saved["state"].get(key, {})).items() if value is not None}
        if not entry:
            continue
        target = target_of(param)
        slots = slots_of(target, group)
        if missing := slots.keys() - entry.keys() - {"step", "master", "remainder", "max_exp_avg_sq"}:
            raise ValueError(f"the state of parameter {key} lacks {sorted(missing)}: is it another optimizer's?")
        entry.setdefault("step", 1)  # torch's SGD counts no steps, and has a buffer only after its first.
        try:
            for name in [name for name in slots if name in entry]:
                entry |= _made(name, entry[name], target, slots[name], keeps_dtype=not converts)
        except ValueError as error:
            raise ValueError(f"parameter {key}: {error}") from None
        state[param] = entry
    return merged, state
