"""One graph that Dynamo read from a layer, rewritten by the patterns."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torchweld._accelerate.body import Body
from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step, module_of
from torchweld._accelerate.graph.prepare import MODE_CHANGES, has_no_value, prepare
from torchweld._accelerate.graph.shapes import fake
from torchweld._accelerate.options import Options
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.layer import PackedLayer
from torchweld._accelerate.patterns import PATTERNS
from torchweld._accelerate.rehearsal import rehearsed_at_first

_NOT_LEFT = ops.VIEWS | ops.PRODUCTS | ops.CONVOLUTIONS | {"contiguous", "empty", "sdpa", "embedding"}
_PLAIN_TENSORS = Tensor, torch.nn.Parameter


class Unreadable(Exception):
    """The layer has to run as it is written. The message says why."""


def rewrite(module: GraphModule, options: Options) -> LayerGraph:
    """Applies the patterns to Dynamo's graph, in place."""
    # Patterns try formulas on small CPU tensors of their own.
    with torch.no_grad(), torch._C.DisableTorchFunction():
        graph = prepare(module.graph, options)
        for pattern in PATTERNS:
            pattern(graph)
    module.graph.lint()
    module.recompile()
    return graph


def are_plain(inputs: Sequence[Any]) -> bool:
    tensors = (input for input in inputs if isinstance(input, Tensor))
    return all(type(one) in _PLAIN_TENSORS and one.layout == torch.strided and not one.is_nested for one in tensors)


def _check_is_followable(module: GraphModule, inputs: Sequence[Any]) -> None:
    if not are_plain(inputs):
        raise Unreadable("it uses a sharded, quantized, nested or sparse tensor")
    for node in module.graph.nodes:
        # Dynamo would fix today what such a function's backward or recomputation does later.
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            what = {"autograd_function_apply": "autograd function", "tag_activation_checkpoint": "checkpoint"}
            raise Unreadable(f"it has its own {what.get(node.target.name(), node.target.name())}")
        if has_no_value(node) and (name := getattr(node.target, "__name__", node.target)) not in MODE_CHANGES:
            raise Unreadable(f"it calls {name}, which changes what later operations do")


def _is_left(node: Node) -> bool:
    """Whether it is a pass of torch's over more than one value."""
    if node.op not in ("call_function", "call_method") or is_step(node) or ops.op_of(node) in _NOT_LEFT:
        return False
    values = fake(node) if isinstance(fake(node), tuple | list) else [fake(node)]
    return any(isinstance(value, Tensor) and value.dim() > 0 for value in values)


class Program:
    """Attributes:
    fused: For each module's path within the layer, the kinds of block that were fused there.
    left: For each such path, the operations that stayed torch's, besides products, convolutions and attention.
    declined: For each such path, what an option asked for and does not get there, and why.
    draws_masks: Whether it has dropout of ours, whose masks are not torch's.
    """

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        _check_is_followable(module, inputs)
        self._changes_modes = any(map(has_no_value, module.graph.nodes))
        graph = rewrite(module, options)
        self.fused = {path: ", ".join(kinds) for path, kinds in graph.fused.items()}
        left: dict[str, dict[str, None]] = collections.defaultdict(dict)
        for node in filter(_is_left, module.graph.nodes):
            left[module_of(node)][ops.op_of(node) or getattr(node.target, "__name__", str(node.target))] = None
        self.left = {path: ", ".join(names) for path, names in left.items()}
        self.declined = graph.declined
        self.draws_masks = any(step.kwargs.get("p") for step in graph.steps())
        self._forward = rehearsed_at_first(module.forward)
        self._body = Body(module.graph) if options.graphs else None
        self._packed = _packed(graph) if options.pack else ""

    def __call__(self, *inputs: Any) -> Any:
        return self.guarded(self._forward, *inputs)

    def guarded(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Calls a function that runs the graph's nodes."""
        if not self._changes_modes:
            return function(*inputs)
        with _modes_restored_on_error():
            return function(*inputs)

    def body(self) -> Body:
        assert self._body is not None
        return self._body

    def packed(self) -> PackedLayer:
        if isinstance(self._packed, str):
            raise Unpackable(self._packed)
        return self._packed


def _packed(graph: LayerGraph) -> PackedLayer | str:
    try:
        with torch.no_grad(), torch._C.DisableTorchFunction():
            return PackedLayer(graph)
    except Unpackable as reason:
        return str(reason)


@contextlib.contextmanager
def _modes_restored_on_error() -> Iterator[None]:
    """A graph has no `with`, only a call to enter and one to leave. Checkpointing ends a recomputation by an error."""
    autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")}
    grad, cache, depth = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() >= depth:
            pass
        if depth == 1:
            torch.clear_autocast_cache()
        for kind, (enabled, dtype) in autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(cache)
        torch.set_grad_enabled(grad)
        raise
