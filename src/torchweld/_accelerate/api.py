"""`accelerate` and its undoing."""

from typing import TypeVar

from torch.nn import Module

from torchweld._accelerate import loss, unit
from torchweld._accelerate.options import Options
from torchweld._accelerate.selection import check_model, modules_to_convert

_Model = TypeVar("_Model", bound=Module)


def accelerate(model: _Model, *, fuse_loss: bool = False) -> _Model:
    """Makes the model's layers run on fused kernels, in place, and returns the model.

    Each kind of layer is read on its first call, and again whenever something that it depends on changes. What cannot
    be read runs as it is written. Classes, parameters, submodules and `state_dict` keys stay as they are.
    `acceleration_report` says what ran, and `decelerate` undoes it all.

    Args:
        fuse_loss: For a Hugging Face language model that is given `labels` in training, never hold all the logits.
            The output's `logits` is then None.
    """
    check_model(model)
    options = Options()
    for module in modules_to_convert(model):
        if (old := unit.unit_of(module)) is None:
            unit.convert(module, options)
        elif old.options | options != old.options:
            unit.convert(module, old.options | options)
    if fuse_loss:
        loss.attach(model)
    return model


def decelerate(model: _Model) -> _Model:
    """Undoes `accelerate`, in place, and returns the model."""
    check_model(model)
    loss.detach(model)
    for module in model.modules():
        unit.restore(module)
    return model
