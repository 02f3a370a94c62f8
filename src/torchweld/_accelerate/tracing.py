"""Reads a small block's forward as an expression over its children, by running it on symbols."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn import Module

from torchweld._accelerate.probe import activation_of, shallow_copy
from torchweld._accelerate.swap import acts_as, linear_sizes, own_class

_FUNCTIONS = {F.gelu: "gelu", F.relu: "relu", torch.relu: "relu", F.silu: "silu", torch.sigmoid: "sigmoid"}


class Term(NamedTuple):
    """`op` is "input", "add", "mul", or what a child is: "linear", "dropout", "layer_norm", "activation" or "other"."""

    op: str
    inputs: tuple["Term", ...] = ()
    child: str | None = None
    detail: Any = None  # An input's position, or an activation's name.


class _Trace:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.steps = dtype, 0
        self.skipped: list[str] = []

    def record(self, op: str, *inputs: Any, child: str | None = None, detail: Any = None) -> "_Symbol":
        self.steps += 1
        return _Symbol(Term(op, tuple(input.term for input in inputs), child, detail), self)


class _Symbol:
    """Stands for a tensor. All that it lacks raises, so a block that looks at shapes or values is not traced."""

    def __init__(self, term: Term, trace: _Trace) -> None:
        self.term, self._trace, self.dtype = term, trace, trace.dtype

    def __add__(self, other: Any) -> "_Symbol":
        return self._trace.record("add", self, other)

    def __mul__(self, other: Any) -> "_Symbol":
        return self._trace.record("mul", self, other)

    def __iadd__(self, other: Any) -> "_Symbol":
        if self.term.op == "input":
            raise TypeError("the block changes its input")
        return self + other

    def __bool__(self) -> bool:
        raise TypeError("the block branches on a value")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "_Symbol":
        (input,) = args
        tanh = (kwargs or {}).get("approximate") == "tanh"
        return input._trace.record("activation", input, detail="gelu_tanh" if tanh else _FUNCTIONS[function])


class _Child:
    """Stands for a child module, and records its calls."""

    def __init__(self, module: Module, name: str, trace: _Trace) -> None:
        self._module, self._name, self._trace = module, name, trace

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module, attribute)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._module)

    def __call__(self, input: _Symbol) -> _Symbol:
        module = self._module
        if acts_as(module, torch.nn.Identity):
            self._trace.skipped.append(self._name)
            return input
        op, activation = "other", None
        if linear_sizes(module):
            op = "linear"
        elif acts_as(module, torch.nn.Dropout):
            op = "dropout"
        elif acts_as(module, torch.nn.LayerNorm) and len(module.normalized_shape) == 1:  # type: ignore[arg-type]
            op = "layer_norm"
        elif activation := activation_of(module):
            op = "activation"
        return self._trace.record(op, input, child=self._name, detail=activation)


def walk(term: Term) -> list[Term]:
    return [term, *(inner for input in term.inputs for inner in walk(input))]


def _attributes(module: Module) -> list[Any]:
    return [(name, id(value), isinstance(value, list | dict) and len(value)) for name, value in vars(module).items()]


def _trace_once(module: Module, arity: int, training: bool) -> tuple[Term, list[str]] | None:
    weights = (param for param in module.parameters() if param.is_floating_point())
    trace, twin = _Trace(next(weights, torch.ones(())).dtype), shallow_copy(module)
    twin.training = training
    twin._modules.update(
        {name: _Child(child, name, trace) for name, child in module._modules.items() if child is not None}
    )
    before = _attributes(twin)
    try:
        term = type(twin).forward(twin, *(_Symbol(Term("input", detail=index), trace) for index in range(arity))).term
    except Exception:  # It does something that a symbol cannot, so it is not a block that we know.
        return None
    # Every step must feed the result exactly once, and the block must keep nothing.
    used = [inner for inner in walk(term) if inner.op != "input"]
    whole = len(used) == len(set(map(id, used))) == trace.steps
    return (term, trace.skipped) if whole and _attributes(twin) == before else None


def trace(module: Module) -> tuple[Term, int, list[str]] | None:
    """The expression, the number of inputs and the identity children; None unless it holds in training and in eval."""
    parameters = list(inspect.signature(own_class(module).forward).parameters.values())[1:]
    arity = sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    traced = _trace_once(module, arity, True)
    if traced is None or traced != _trace_once(module, arity, False):
        return None
    return traced[0], arity, traced[1]
