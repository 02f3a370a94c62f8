"""The rule for blocks in which a batch or group norm feeds an activation, perhaps through a residual sum.

The block's own forward still runs, so its branches and random choices stay its own. A trace only finds the norms that
are worth deferring, and those return a `Pending` result while the block runs.
"""

import dataclasses
import functools
import inspect
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import Module

from torchweld._accelerate import probe
from torchweld._accelerate.channel_norms import DEFERRAL, is_bare, is_channel_norm, sample_input
from torchweld._accelerate.pending import ACTIVATIONS, Pending, settled
from torchweld._accelerate.swap import Forward, Fusion, acts_as, own_class
from torchweld._core.modules import is_unobserved
from torchweld._core.versions import saved_tensor_hooks

# They return their input, or hand it straight to one of `ACTIVATIONS`.
_PASSING, _ACTIVATING = (torch.nn.Identity,), (torch.nn.ReLU, torch.nn.SiLU, torch.nn.GELU)


class _Chain(NamedTuple):
    norm: str
    through: tuple[tuple[str, type], ...]  # The children that get the pending result.
    adds: bool


@dataclasses.dataclass(frozen=True)
class NormBlockFusion(Fusion):
    kind: str
    chains: tuple[_Chain, ...]

    def run(self, module: Any, original: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        children, hooks = module._modules, saved_tensor_hooks()
        deferred = [children[chain.norm] for chain in self.chains if _is_intact(chain, children)]

        def defer(norm: Module, input: Tensor) -> Pending | None:
            # A part that the block checkpoints runs again outside it, and must save the same tensors both times.
            return Pending(norm, input) if norm in deferred and saved_tensor_hooks() == hooks else None

        token = DEFERRAL.set(defer)
        try:
            result = original(module, *args, **kwargs)
        finally:
            DEFERRAL.reset(token)
        return result if type(result) is Tensor else settled(result)

    def check(self, module: Module) -> None:
        for chain in self.chains:
            norm, *rest = (probe.replica(module.get_submodule(name)) for name in (chain.norm, *dict(chain.through)))
            inputs = [sample_input(norm) for _ in range(1 + chain.adds)]
            forms = (functools.partial(_follow, start, rest) for start in (functools.partial(Pending, norm), norm))
            probe.compare_functions(next(forms), next(forms), inputs)


def _follow(start: Forward, children: list[Module], input: Tensor, *residual: Tensor) -> Any:
    value = functools.reduce(operator.add, residual, start(input))
    return settled(functools.reduce(lambda value, child: child(value), children, value))


def _is_intact(chain: _Chain, children: dict[str, Any]) -> bool:
    if chain.norm not in children or not is_bare(children[chain.norm]) or not is_unobserved(children[chain.norm]):
        return False
    return all(type(children.get(name)) is kind and is_unobserved(children[name]) for name, kind in chain.through)


class _Recorder(fx.proxy.GraphAppendingTracer):
    """Takes any value as an argument, and answers every branch on a tensor in the same way."""

    def __init__(self, answer: bool) -> None:
        super().__init__(fx.Graph())
        self.answer = answer

    def create_arg(self, a: Any) -> Any:
        return super().create_arg(a) if isinstance(a, fx.Proxy | tuple | list | dict) else None

    def to_bool(self, obj: fx.Proxy) -> bool:
        return self.answer

    def call(self, name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.create_proxy("call_module", name, args, kwargs)


def _record(module: Module, training: bool) -> fx.Graph | None:
    parameters = list(inspect.signature(own_class(module).forward).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    for answer in (False, True):
        recorder, twin = _Recorder(answer), probe.replica(module, training)
        for name, inner in list(twin.named_modules())[1:]:
            inner.forward = functools.partial(recorder.call, name)
        try:
            result = type(twin).forward(twin, *(recorder.proxy(recorder.graph.placeholder(name)) for name in required))
        except Exception:  # It needs the other answer, or does something that a proxy cannot.
            continue
        recorder.graph.output(recorder.create_arg(result))
        return recorder.graph
    return None


def _chain_from(node: fx.Node, children: dict[str, Any]) -> _Chain | None:
    norm, through, adds = str(node.target), [], False
    while len(node.users) == 1:
        node = next(iter(node.users))
        child = children.get(str(node.target)) if node.op == "call_module" else None
        if child is not None and any(acts_as(child, kind) for kind in (*_PASSING, *_ACTIVATING)):
            through.append((str(node.target), own_class(child)))
            if not isinstance(child, _PASSING):
                return _Chain(norm, tuple(through), adds)
        elif node.target in ACTIVATIONS:
            return _Chain(norm, tuple(through), adds)
        elif node.target is operator.add and not adds and not isinstance(children[norm], torch.nn.GroupNorm):
            adds = True
        else:
            break
    return None


def _chains(graph: fx.Graph | None, children: dict[str, Any]) -> set[_Chain]:
    """Those of the norms whose every call starts a chain."""
    calls = [node for node in (graph.nodes if graph else ()) if node.op == "call_module" and node.target in children]
    found = [(node.target, _chain_from(node, children)) for node in calls if is_bare(children[node.target])]
    return {chain for norm, chain in found if chain and all(other == chain for name, other in found if name == norm)}


def match(module: Module) -> Fusion | None:
    children: dict[str, Any] = module._modules
    if not any(map(is_channel_norm, children.values())):
        return None
    chains = sorted(_chains(_record(module, True), children) & _chains(_record(module, False), children))
    kinds = (
        ("GroupNorm" if isinstance(children[chain.norm], torch.nn.GroupNorm) else "BatchNorm")
        + (" + residual" if chain.adds else "")
        + " + activation"
        for chain in chains
    )
    return NormBlockFusion(", ".join(dict.fromkeys(kinds)), tuple(chains)) if chains else None
