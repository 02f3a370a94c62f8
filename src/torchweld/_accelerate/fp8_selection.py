"""What `fp8=True` decides for a whole model: where its output layer may be, and which of our own modules take part."""

import collections
from collections.abc import Iterator

import torch
from torch.nn import Module

from torchweld._accelerate.patterns.fp8_choice import DECLINED
from torchweld._accelerate.program import Program
from torchweld._accelerate.unit import unit_of
from torchweld._ops.dense.experts.mixture import Experts
from torchweld._ops.dense.fp8.copies import forget_copies
from torchweld._ops.dense.linear.api import MLP
from torchweld._transformer.layer import TransformerLayer

_TURNED_ON = "_torchweld_turned_on_fp8"


def inner_modules(converted: dict[Module, bool]) -> set[Module]:
    """The repeated layers of which there are several, and all their parts. None of them is the output layer."""
    kinds = {layer: tuple(map(type, layer.modules())) for layer, is_repeated in converted.items() if is_repeated}
    counts = collections.Counter(kinds.values())
    return {part for layer, kind in kinds.items() if counts[kind] > 1 for part in layer.modules()}


def turn_on_ours(model: Module, inner: set[Module]) -> None:
    for module in model.modules():
        takes_part = isinstance(module, TransformerLayer | Experts) or (isinstance(module, MLP) and module in inner)
        if takes_part and not module.fp8:
            vars(module).update({"fp8": True, _TURNED_ON: True})


def undo(model: Module) -> None:
    forget_copies(model.parameters())
    for module in model.modules():
        if vars(module).pop(_TURNED_ON, False):
            vars(module)["fp8"] = False


def unreached_layers(module: Module, name: str = "") -> Iterator[tuple[str, str]]:
    """The linear layers that no pattern has seen, with the reason. Our own modules warn by themselves."""
    unit = unit_of(module)
    if unit is not None and (isinstance(unit.outcome, Program) or not _has_run(module)):
        return
    if isinstance(module, torch.nn.Linear):
        yield name, DECLINED + "it is outside the blocks that were converted"
    elif not (isinstance(module, TransformerLayer | MLP) and module.fp8):
        for path, child in module.named_children():
            yield from unreached_layers(child, f"{name}.{path}" if name else path)


def _has_run(module: Module) -> bool:
    return any(getattr(unit_of(part), "outcome", None) for part in module.modules())
