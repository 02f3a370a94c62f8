"""Makes a model that was cast look like an fp32 one from outside."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm


def cast_floats(value: Any, dtype: torch.dtype, devices: Collection[str] | None = None) -> Any:
    """Through containers, dataclasses and batches that have a `to`. Anything else stays the same object."""
    if isinstance(value, Tensor):
        chosen = value.is_floating_point() and (devices is None or value.device.type in devices)
        return value.to(dtype) if chosen else value
    if isinstance(value, list | tuple):
        items = [cast_floats(item, dtype, devices) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        changed = {key: new for key, old in value.items() if (new := cast_floats(old, dtype, devices)) is not old}
        if not changed:
            return value
        result = copy.copy(value) if isinstance(value, MutableMapping) else dict(value)
        for key, item in changed.items():
            result[key] = item
        return result
    if hasattr(value, "to") and not isinstance(value, type | torch.nn.Module):
        return value.to(dtype)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        value = copy.copy(value)
        vars(value).update(cast_floats(vars(value), dtype, devices))
    return value


def is_affine_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def cast_own_tensors(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """In place and without its children, so that optimizers keep their parameters."""
    module._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, recurse=False)


def _widen_state(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in (*module._parameters, *module._buffers):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 2:
            state[prefix + name] = value.float()


def widen_state_dicts(model: torch.nn.Module) -> None:
    for module in model.modules():
        module._register_state_dict_hook(_widen_state)


class CastForward:
    """Takes the place of a model's `forward`, which some programs call directly. It survives copying and pickling."""

    def __init__(self, model: torch.nn.Module, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
        self.__wrapped__, self._inputs, self._outputs = model.forward, inputs, outputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs is not None:
            args, kwargs = cast_floats((args, kwargs), self._inputs)
        return cast_floats(self.__wrapped__(*args, **kwargs), self._outputs)
