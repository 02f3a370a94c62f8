"""`initialize`, and the loss scales' state."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from apex.amp import _models
from apex.amp._amp_state import _amp_state
from apex.amp._process_optimizer import process_optimizer
from apex.amp.amp import start_casting
from apex.amp.scaler import LossScaler


@dataclasses.dataclass
class Properties:
    opt_level: str
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | None
    loss_scale: float | str
    enabled: bool = True

    @property
    def options(self) -> dict[str, Any]:
        return vars(self)


opt_levels = {
    "O0": Properties("O0", torch.float32, False, None, False, 1.0),
    "O1": Properties("O1", None, True, None, None, "dynamic"),
    "O2": Properties("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Properties("O3", torch.float16, False, False, False, 1.0),
}


def _properties(opt_level: str, **overrides: Any) -> Properties:
    """Command lines give the overrides as strings."""
    if opt_level not in opt_levels:
        raise RuntimeError(f"opt_level must be 'O0', 'O1', 'O2' or 'O3', with the letter O, got {opt_level!r}")
    given = {name: value for name, value in overrides.items() if value is not None}
    for name in given.keys() & {"patch_torch_functions", "keep_batchnorm_fp32", "master_weights"}:
        if str(given[name]) not in ("True", "False", "1", "0"):
            raise ValueError(f"{name} must be True or False, got {given[name]!r}")
        given[name] = str(given[name]) in ("True", "1")
    if given.get("loss_scale", "dynamic") != "dynamic":
        given["loss_scale"] = float(given["loss_scale"])
    refused = {"keep_batchnorm_fp32", "master_weights"} if opt_level == "O1" else {"patch_torch_functions"}
    if opt_level == "O1" and given.get("cast_model_type") not in (None, False, torch.float32):
        refused.add("cast_model_type")
    if (clash := sorted(name for name in refused if given.get(name))) and not _amp_state.hard_override:
        raise RuntimeError(f"{clash[0]} does not go with {opt_level}: only O1 casts around functions and not the model")
    return dataclasses.replace(opt_levels[opt_level], **given)


def _listed(things: Any) -> list[Any]:
    return [] if things is None else list(things) if isinstance(things, list | tuple) else [things]


def _check(models: Sequence[torch.nn.Module], optimizers: Sequence[Any]) -> None:
    from apex.parallel import DistributedDataParallel

    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"models must be a module or a list of them, got {type(model).__name__}")
        if isinstance(
            model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel | DistributedDataParallel
        ):
            raise RuntimeError(f"call amp.initialize before wrapping the model in {type(model).__name__}")
        for name, param in () if _amp_state.allow_incoming_model_not_fp32 else model.named_parameters():
            if param.is_floating_point() and param.dtype != torch.float32:
                raise RuntimeError(f"amp casts the model itself, so it must be fp32, but {name} is {param.dtype}")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizers must be a torch optimizer or a list of them, got {type(optimizer).__name__}")
        if hasattr(optimizer, "_amp_stash"):
            raise RuntimeError("an optimizer may go through amp.initialize only once")


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Changes the models and optimizers in place, and returns them as given: the models alone if there is no optimizer.

    O0 is fp32. O1 casts around functions. O2 casts the model, less its batch norms, and keeps fp32 master weights. O3
    casts the whole model. O1 and O2 scale the loss dynamically.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.opt_properties, _amp_state.loss_scalers = dataclasses.replace(opt_levels["O0"], enabled=False), []
        return result
    properties = _properties(
        opt_level, cast_model_type=cast_model_type, patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32, master_weights=master_weights, loss_scale=loss_scale,
    )  # fmt: skip
    models, optimizers = _listed(models), _listed(optimizers)
    _check(models, optimizers)
    limits = {"min_loss_scale": min_loss_scale, "max_loss_scale": max_loss_scale}
    scalers = [LossScaler(properties.loss_scale, **limits) for _ in range(num_losses)]  # type: ignore[arg-type]
    _amp_state.opt_properties, _amp_state.loss_scalers, _amp_state.verbosity = properties, scalers, verbosity

    dtype = properties.cast_model_type or None
    for model in models:
        for module in model.modules() if dtype else ():
            if dtype and not (properties.keep_batchnorm_fp32 and _models.is_affine_batch_norm(module)):
                _models.cast_own_tensors(module, dtype)
        if dtype:
            _models.widen_state_dicts(model)
        if dtype or cast_model_outputs:
            model.forward = _models.CastForward(model, dtype, cast_model_outputs or torch.float32)
    for optimizer in optimizers:
        process_optimizer(optimizer, bool(properties.master_weights))
    if properties.patch_torch_functions:
        devices = {
            param.device.type for param in itertools.chain.from_iterable(map(torch.nn.Module.parameters, models))
        }
        start_casting({"cuda"} if "cuda" in devices else devices or {"cuda" if torch.cuda.is_available() else "cpu"})
    return result


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    destination = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers):
        destination[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return destination


def load_state_dict(state_dict: dict[str, Any]) -> None:
    """Scales are assigned in order, and those that either side lacks are left out."""
    if not hasattr(_amp_state, "loss_scalers"):
        raise RuntimeError("call amp.initialize before amp.load_state_dict")
    if unexpected := [key for key in state_dict if "loss_scaler" not in key]:
        raise RuntimeError(f"amp's state has only the keys 'loss_scalerN', got {unexpected}")
    for scaler, saved in zip(_amp_state.loss_scalers, state_dict.values(), strict=False):
        scaler._loss_scale, scaler._unskipped = saved["loss_scale"], saved["unskipped"]
