"""The rule for feed-forward and residual blocks. It goes by what a block computes, not by any name."""

import dataclasses
from typing import Any

import torch
from torch.nn import Module

from torchweld._accelerate import probe
from torchweld._accelerate.steps import Activate, AddResidual, Arithmetic, Call, Gate, Input, Step
from torchweld._accelerate.swap import Forward, Fusion, Unfit, can_bypass, linear_sizes, own_class, suit_kernels
from torchweld._accelerate.tracing import Term, trace, walk


@dataclasses.dataclass(frozen=True)
class BlockFusion(Fusion):
    kind: str
    result: Step
    widths: tuple[int, ...]  # Of the inputs.
    children: tuple[str, ...]
    absorbed: tuple[tuple[str, type], ...]  # The children that are no longer called, besides linear layers.
    linears: tuple[str, ...]

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs or len(args) != len(self.widths) or not suit_kernels(args) or not self._still_fits(module._modules):
            return original(module, *args, **kwargs)
        return self.result(module._modules, args)

    def _still_fits(self, children: dict[str, Any]) -> bool:
        if tuple(children) != self.children or not can_bypass(children, self.absorbed):
            return False
        if len(self.linears) == 1:
            return True
        # The trace saw one dtype throughout. T5, for one, casts between layers that differ.
        weights = (getattr(children[name], "weight", None) for name in self.linears)
        return len({weight.dtype for weight in weights if isinstance(weight, torch.Tensor)}) <= 1

    def check(self, module: Module) -> None:
        probe.compare(module, self, *(torch.randn(2, 3, width) for width in self.widths))


def _past_dropout(term: Term) -> tuple[str | None, Term]:
    return (term.child, term.inputs[0]) if term.op == "dropout" else (None, term)


def _activated_linear(term: Term) -> Any:
    return term.inputs[0] if term.op == "activation" and term.inputs[0].op == "linear" else None


class _Rewriter:
    """Turns an expression into steps, from the outside in, taking the largest pattern that fits."""

    def __init__(self, module: Module) -> None:
        self.children: dict[str, Any] = module._modules
        self.kinds: list[str] = []

    def step(self, term: Any) -> Step:
        if term.op == "input":
            return Input(term.detail)
        if fused := self._gated(term) or self._activated(term) or self._residual(term):
            return fused
        if term.op in ("add", "mul"):
            return Arithmetic(term.op, *map(self.step, term.inputs))
        if term.child is None:
            raise Unfit("it applies an activation function to something other than a linear layer")
        return Call(term.child, self.step(term.inputs[0]))

    def _gated(self, term: Any) -> Step | None:
        if term.op != "linear":
            return None
        dropout, product = _past_dropout(term.inputs[0])
        operands: Any = product.inputs
        for activated, up in (operands, operands[::-1]) if product.op == "mul" else ():
            gate = _activated_linear(activated)
            if gate and up.op == "linear" and gate.inputs[0] is up.inputs[0]:
                if linear_sizes(self.children[gate.child]) != linear_sizes(self.children[up.child]):
                    return None
                self.kinds.append("gated MLP")
                return Gate(gate.child, up.child, activated.detail, dropout, term.child, self.step(up.inputs[0]))
        return None

    def _activated(self, term: Any) -> Step | None:
        last = term.child if term.op == "linear" else None
        dropout, activated = _past_dropout(term if last is None else term.inputs[0])
        first = _activated_linear(activated)
        if first is None:
            return None
        self.kinds.append("dense + activation" if last is None else "MLP")
        return Activate(first.child, activated.detail, dropout, last, self.step(first.inputs[0]))

    def _residual(self, term: Any) -> Step | None:
        norm = term.child if term.op == "layer_norm" else None
        total = term if norm is None else term.inputs[0]
        for branch, residual in (total.inputs, total.inputs[::-1]) if total.op == "add" else ():
            dense: Any
            dropout, dense = _past_dropout(branch)
            if dense.op == "linear":
                self.kinds.append("dense + dropout + residual" + ("" if norm is None else " + norm"))
                return AddResidual(dense.child, dropout, norm, self.step(dense.inputs[0]), self.step(residual))
        return None


def _input_widths(terms: list[Term], arity: int, children: dict[str, Any]) -> tuple[int, ...]:
    """A lone input is as wide as the innermost linear layer. Of several, one that no layer takes is a residual."""
    linears: list[Any] = [
        (term.inputs[0], linear_sizes(children[term.child or ""])) for term in terms if term.op == "linear"
    ]
    if arity == 1:
        return (linears[-1][1][0],)
    taken = {input.detail: sizes[0] for input, sizes in linears if input.op == "input"}
    return tuple(taken.get(position, linears[0][1][1]) for position in range(arity))


def match(module: Module) -> Fusion | None:
    children: dict[str, Any] = module._modules
    if not any(map(linear_sizes, children.values())) or (traced := trace(module)) is None:
        return None
    term, arity, identities = traced
    rewriter, terms = _Rewriter(module), walk(term)
    result = rewriter.step(term)
    if not rewriter.kinds:
        return None
    linears = tuple(dict.fromkeys(term.child for term in terms if term.op == "linear" and term.child))
    bypassed = [term.child for term in terms if term.child and term.op in ("dropout", "activation", "layer_norm")]
    absorbed = {name: own_class(children[name]) for name in [*bypassed, *identities]}
    return BlockFusion(
        ", ".join(dict.fromkeys(rewriter.kinds)), result, _input_widths(terms, arity, children),
        tuple(children), tuple(absorbed.items()), linears,
    )  # fmt: skip
