"""What a change of blocks means for the optimizers and averages of a layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchweld._core.sharding import is_sharded
from torchweld._ops.blocksparse.matmul.holder import HoldsLayouts, replace_values_
from torchweld._ops.blocksparse.matmul.layout import BlockLayout
from torchweld._ops.blocksparse.rows.api import copy_closed_
from torchweld.optim import EMA

Trainer = Optimizer | EMA


def _kept_for(param: Tensor, trainer: Trainer) -> list[Tensor]:
    """What a trainer keeps for each block of a parameter."""
    if isinstance(trainer, EMA):
        kept = [average for weight, average in zip(trainer._weights, trainer.averages, strict=True) if weight is param]
    else:
        values = trainer.state.get(param, {}).values()
        kept = [value for value in values if isinstance(value, Tensor) and value.shape[:1] == param.shape[:1]]
    if any(map(is_sharded, (param, *kept))):
        raise ValueError("the weight and its state must not be sharded")
    return kept


def _check(layer: HoldsLayouts, trainers: Sequence[Trainer]) -> None:
    if not isinstance(layer, HoldsLayouts):
        raise TypeError(f"layer must be one of torchweld's block-sparse layers, got {type(layer).__name__}")
    for trainer in trainers:
        if not isinstance(trainer, Optimizer | EMA):
            raise TypeError(f"each trainer must be an optimizer or an EMA, got {type(trainer).__name__}")


@torch.no_grad()
def rebuild(layer: HoldsLayouts, *trainers: Trainer, layout: Any = None, name: str = "layout") -> None:
    """Gives a layer another layout in place, and its optimizers and averages the state to match.

    Blocks that stay keep their weights, gates and state. New ones start at zero with an open gate, so the layer's
    result does not change. The parameters stay the same objects, and lose their gradients.

    Args:
        layer: A block-sparse linear layer, convolution or LSTM.
        *trainers: The optimizers and `EMA`s that hold its parameters.
        layout: The new layout; by default, the blocks whose gate is not zero.
        name: Which of the layer's layouts: an LSTM also has "input_layout".
    """
    _check(layer, trainers)
    if name not in layer.layouts:
        raise ValueError(f"name must be one of the layer's layouts {list(layer.layouts)}, got {name!r}")
    old, gate = layer.layouts[name].mask, getattr(layer, "gate", None)
    if layout is None and gate is None:
        raise ValueError("a layer with no gate must be given a layout")
    new = BlockLayout(old.masked_scatter(old, gate.cpu() != 0) if layout is None and gate is not None else layout)
    if new.shape != old.shape:
        raise ValueError(f"layout must have the layer's shape {tuple(old.shape)}, got {new.shape}")
    changes = {}
    for tensor in (getattr(layer, key) for key in layer._per_block[name]):
        changes[tensor] = float(tensor is gate)
        for trainer in trainers:
            changes |= dict.fromkeys(_kept_for(tensor, trainer), float(tensor is gate and isinstance(trainer, EMA)))
    for tensor, start in changes.items():
        values = tensor.new_full((new.blocks, *tensor.shape[1:]), start)
        values[old[new.mask]] = tensor[new.mask[old]]
        replace_values_(tensor, values)
    layer.layouts[name] = new


class _Freezer:
    """Puts the closed blocks aside before a step, and back after it."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._aside: list[tuple[Tensor, Tensor, Tensor]] = []

    @torch.no_grad()
    def put_aside(self, trainer: Trainer, *_: Any) -> None:
        weight, gate = self._layer.weight, self._layer.gate.clone()  # The step may move a learned gate.
        tensors = _kept_for(weight, trainer) + ([] if isinstance(trainer, EMA) else [weight])
        self._aside = [(tensor, torch.empty_like(tensor), gate.to(tensor.device)) for tensor in tensors]
        for tensor, spare, gate in self._aside:
            copy_closed_(spare, tensor, gate)

    @torch.no_grad()
    def put_back(self, *_: Any) -> None:
        while self._aside:
            copy_closed_(*self._aside.pop())


def freeze_closed_blocks(layer: HoldsLayouts, *trainers: Trainer) -> None:
    """From now on, steps leave alone each block whose gate is zero, and its state.

    Args:
        layer: A block-sparse layer with a gate.
        *trainers: The optimizers and `EMA`s whose steps are meant.
    """
    _check(layer, trainers)
    if getattr(layer, "gate", None) is None:
        raise ValueError('the layer must have a gate: make it with gate="fixed" or "learned"')
    for trainer in trainers:
        freezer = _Freezer(layer)
        if isinstance(trainer, EMA):
            trainer._around_update += ((freezer.put_aside, freezer.put_back),)
        else:
            trainer.register_step_pre_hook(freezer.put_aside)
            trainer.register_step_post_hook(freezer.put_back)
