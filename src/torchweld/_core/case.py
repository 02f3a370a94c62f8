"""The record of one form of an op. The contract tests and the benchmarks both run on it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._core import random

Shape = tuple[int, ...]
Inputs = dict[str, Any]
Drop = Callable[[Tensor, float, int], Tensor]


@dataclasses.dataclass(frozen=True)
class Maker:
    """Makes a case's random inputs."""

    device: torch.device
    dtype: torch.dtype

    def __call__(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return values.normal_(mean, std).requires_grad_()

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, device=self.device)

    def chance(self, p: float, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) < p

    def image(self, shape: Shape, channels_last: bool) -> Tensor:
        if not channels_last:
            return self(*shape, mean=0.5, std=2.0)
        return self(shape[0], *shape[2:], shape[1], mean=0.5, std=2.0).detach().movedim(-1, 1).requires_grad_()

    def parameters(self, module: torch.nn.Module) -> Inputs:
        """Random values for the parameters of a module, by name."""
        inputs = {}
        for name, param in module.named_parameters():
            gain = param.dim() == 1 and name.endswith("weight")
            std = 0.1 if param.dim() == 1 else param.shape[-1] ** -0.5
            inputs[name] = self(*param.shape, mean=float(gain), std=std)
        return inputs


@dataclasses.dataclass(frozen=True)
class Case:
    """
    Attributes:
        inputs: `(maker, *shape)` to the keywords of `ours`. Those that require a gradient are differentiated.
        plain: The same maths as a user would write it in torch, taking a dropout function first.
        shapes: Small shapes for tests. The first number is a batch size, which may be anything.
        many_rows: A large batch size at which `plain` is still cheap.
        double_backward: The kernels have one. Otherwise asking for it raises.
        huge: The shape that is repeated past 2^31 elements, where the small ones would be too narrow for that.
        gradient: "surrogate" if backward is by design not the derivative of forward, and None if there is no backward.
        batched: False if the first number of a shape sizes a weight, so that a new one may be compiled anew.
    """

    name: str
    inputs: Callable[..., Inputs]
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    shapes: Sequence[Shape]
    _: dataclasses.KW_ONLY
    many_rows: int = 70_000
    double_backward: bool = False
    huge: Shape | None = None
    gradient: Literal["exact", "surrogate"] | None = "exact"
    batched: bool = True

    def oracle(self, **inputs: Any) -> Any:
        """`plain` with our dropout masks: under one seed it computes what `ours` does."""
        return self.plain(_our_masks, **inputs)

    def eager(self, **inputs: Any) -> Any:
        return self.plain(_torch_masks, **inputs)


def _our_masks(values: Tensor, p: float, width: int) -> Tensor:
    return random.drop(values, random.draw_seed(values.device), p, width) if p else values


def _torch_masks(values: Tensor, p: float, width: int) -> Tensor:
    return F.dropout(values, p)


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def leaves(inputs: Inputs) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor) and value.requires_grad}


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """New inputs, as leaves that require a gradient where the old ones do."""
    return {
        name: function(value.detach()).requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
        for name, value in inputs.items()
    }
