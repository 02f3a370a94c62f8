"""The steps of a fused block. Each finds the block's children by name when it runs.

A linear layer with LoRA or a hook is called as it is, and the work around it stays fused.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.residual import offer_port, take_port
from torchweld._accelerate.swap import can_multiply, linear_parts
from torchweld._ops.dense.gated.api import gated
from torchweld._ops.dense.linear.steps import activate_linear, project, project_together
from torchweld._ops.dense.pointwise.api import bias_activation, dropout_add
from torchweld._ops.norm.layer_norm.api import add_layer_norm

Children = Mapping[str, Any]
Step = Callable[[Children, Sequence[Tensor]], Tensor]


def _parts(layer: Any, input: Tensor) -> tuple[Tensor, Tensor | None] | None:
    parts = linear_parts(layer)
    # The layer itself reports an input that does not fit.
    return parts if parts is not None and can_multiply(input, parts[0]) else None


def _without_bias(layer: Any, input: Tensor) -> tuple[Tensor, Tensor | None]:
    """The layer's result less its bias, and the bias, for the next pass to add."""
    parts = _parts(layer, input)
    return (layer(input), None) if parts is None else (project(input, parts[0]), parts[1])


def _rate(children: Children, name: str | None) -> float:
    return children[name].p if name is not None and children[name].training else 0.0


@dataclasses.dataclass(frozen=True)
class Input:
    position: int

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[self.position]


@dataclasses.dataclass(frozen=True)
class Call:
    child: str
    input: Step

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        return children[self.child](self.input(children, inputs))


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    op: str
    left: Step
    right: Step

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        return getattr(torch, self.op)(self.left(children, inputs), self.right(children, inputs))


@dataclasses.dataclass(frozen=True)
class Activate:
    """`[last](dropout(activation(first(input))))`."""

    first: str
    activation: str
    dropout: str | None
    last: str | None
    input: Step

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        input, p = self.input(children, inputs), _rate(children, self.dropout)
        if self.last is None and (parts := _parts(children[self.first], input)):
            (hidden,), port = project_together(input, [(parts[0], None)])
            hidden = bias_activation(hidden, parts[1], self.activation, dropout_p=p)
            offer_port(hidden, input, port)
            return hidden
        hidden, bias = _without_bias(children[self.first], input)
        if self.last is not None and (parts := _parts(children[self.last], hidden)):
            return activate_linear(hidden, self.activation, *parts, input_bias=bias, p=p)
        hidden = bias_activation(hidden, bias, self.activation, dropout_p=p)
        return hidden if self.last is None else children[self.last](hidden)


@dataclasses.dataclass(frozen=True)
class Gate:
    """`last(dropout(activation(gate(input)) * up(input)))`. The product is not kept, but computed again in backward."""

    gate: str
    up: str
    activation: str
    dropout: str | None
    last: str
    input: Step

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        input = self.input(children, inputs)
        first, second = _parts(children[self.gate], input), _parts(children[self.up], input)
        if first and second:
            (gate, up), _ = project_together(input, [first, second])
        else:
            gate, up = children[self.gate](input), children[self.up](input)
        p = _rate(children, self.dropout)
        if gate.dtype == up.dtype and (parts := _parts(children[self.last], gate)):
            return activate_linear(gate, self.activation, *parts, up=up, p=p, recompute=True)
        return children[self.last](gated(gate, up, self.activation, p))


@dataclasses.dataclass(frozen=True)
class AddResidual:
    """`[norm](dropout(dense(input)) + residual)`."""

    dense: str
    dropout: str | None
    norm: str | None
    input: Step
    residual: Step

    def __call__(self, children: Children, inputs: Sequence[Tensor]) -> Tensor:
        branch = self.input(children, inputs)
        hidden, bias = _without_bias(children[self.dense], branch)
        residual, p = self.residual(children, inputs), _rate(children, self.dropout)
        if residual.shape != hidden.shape:
            total = bias_activation(hidden, bias, "identity", dropout_p=p) + residual
            return total if self.norm is None else children[self.norm](total)
        if self.norm is None:
            return dropout_add(hidden, residual, p, bias=bias)
        norm, residual = children[self.norm], take_port(branch, residual)
        return add_layer_norm(
            hidden, residual, norm.normalized_shape, norm.weight, norm.bias, norm.eps, input_bias=bias, dropout_p=p
        )
