"""`accelerate` and its undoing."""

import dataclasses
import warnings
from typing import TypeVar

from torch.nn import Module

from torchweld._accelerate import fp8_selection, loss, unit
from torchweld._accelerate.executor import Executor
from torchweld._accelerate.experts import config_view
from torchweld._accelerate.options import Options
from torchweld._accelerate.selection import check_model, modules_to_convert

_Model = TypeVar("_Model", bound=Module)


def accelerate(
    model: _Model, *, fuse_loss: bool = False, pack: bool = False, graphs: bool = False, fp8: bool = False
) -> _Model:
    """Makes the model's layers run on fused kernels, in place, and returns the model.

    Each kind of layer is read on its first call, and again whenever something that it depends on changes. What cannot
    be read runs as it is written. Classes, parameters, submodules and `state_dict` keys stay as they are.
    `acceleration_report` says what ran, and `decelerate` undoes it all.

    Args:
        fuse_loss: For a Hugging Face language model that is given `labels` in training, never hold all the logits.
            The output's `logits` is then None.
        pack: Run the repeated layers on a padded batch's real tokens only. They give zeros at padded positions.
        graphs: Replay the repeated layers from CUDA graphs, forward and backward.
        fp8: Multiply in FP8 in the wide linear layers, except the output layer, and in experts that gain by it. It
            needs sm_89 or newer.
    """
    check_model(model)
    _convert(model, Options(pack=pack, graphs=graphs, fp8=fp8))
    config_view.attach(model)
    if fuse_loss:
        loss.attach(model)
    return model


def _convert(model: Module, options: Options) -> None:
    """Options that an earlier call turned on stay on."""
    modules = dict(modules_to_convert(model))
    for module in modules:
        if (old := unit.unit_of(module)) is not None:
            options |= old.options
    executor = Executor(options) if options.pack or options.graphs else None
    if executor is not None and not any(modules.values()):
        warnings.warn("torchweld found no repeated layers, so `pack` and `graphs` will do nothing", stacklevel=3)
    inner = fp8_selection.inner_modules(modules) if options.fp8 else set()
    if options.fp8:
        fp8_selection.turn_on_ours(model, inner)
    for module, is_repeated in modules.items():
        wanted = options if is_repeated else dataclasses.replace(options, pack=False, graphs=False)
        wanted = dataclasses.replace(wanted, may_end_model=options.fp8 and module not in inner)
        if (old := unit.unit_of(module)) is None or old.options != wanted:
            unit.convert(module, wanted, executor if is_repeated else None)


def decelerate(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model."""
    check_model(model)
    loss.detach(model)
    config_view.detach(model)
    fp8_selection.undo(model)
    for module in model.modules():
        unit.restore(module)
    return model
