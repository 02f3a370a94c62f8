"""Low-rank adapters: `base(x) + B(A(dropout(x))) * scale`, with any casts that lose nothing which the result keeps."""

import collections
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step, module_of
from torchweld._accelerate.graph.shapes import fake, same_shape
from torchweld._accelerate.patterns.feed_forward import is_dropout
from torchweld._accelerate.patterns.fp8_choice import stands_apart
from torchweld._accelerate.steps.elementwise import gate
from torchweld._accelerate.steps.linear import linear
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._ops.dense.lora.reference import HIGHEST_RANK, LARGEST_BUNDLE


class _Adapter(NamedTuple):
    """`a` and `b` are its two `linear` steps."""

    a: Any
    b: Any
    scale: float
    p: float

    @property
    def rank(self) -> int:
        return fake(self.a.kwargs["weight"]).shape[0]

    @property
    def kind(self) -> tuple[Any, ...]:
        """Adapters of one kind can share their launches."""
        stored = [fake(step.kwargs["weight"]).dtype for step in (self.a, self.b)]
        return self.rank, self.p, self.a.kwargs["dtype"], *stored


class _Layer(NamedTuple):
    """`result` is the node that holds the base's result with all its adapters added."""

    result: Node
    base: Any
    adapters: list[_Adapter]

    def steps(self) -> list[Any]:
        return [self.base, *(step for adapter in self.adapters for step in (adapter.a, adapter.b))]


def _is_harmless_cast(node: Any, dtype: torch.dtype) -> bool:
    return ops.is_cast(node) and fake(node).dtype in (dtype, torch.float32)


def _scaled(graph: LayerGraph, node: Any, user: Node) -> tuple[Node, float] | None:
    """The tensor and the number of which the node is the product."""
    for values, scale in graph.operands(node, "mul", user):
        if ops.is_float(values) and ops.is_number(scale):
            return values, scale
    for values, divisor in graph.operands(node, "div", user)[:1]:
        if ops.is_float(values) and ops.is_number(divisor) and divisor != 0:
            return values, 1 / divisor
    return None


def _factor_behind(graph: LayerGraph, node: Any, user: Node, dtype: torch.dtype) -> tuple[Any, float]:
    """The product with no bias that only casts and scales lie behind, or None, and the product of those scales."""
    scale = 1.0
    while graph.feeds_only(node, user):
        if is_step(node, linear):
            return node if node.kwargs["bias"] is None else None, scale
        found = (node.args[0], 1.0) if _is_harmless_cast(node, dtype) else _scaled(graph, node, user)
        if found is None:
            break
        user, node, scale = node, found[0], scale * found[1]
    return None, scale


def _dropout_from(graph: LayerGraph, base: Any, a: Any) -> float | None:
    """The dropout between the base's input and A; None unless A takes that input."""
    user, node, p, is_own = a, a.kwargs["input"], 0.0, True
    while node is not base.kwargs["input"]:
        is_own = is_own and graph.feeds_only(node, user)  # A mask that others see too must stay where it is.
        if is_dropout(node) and is_own and not p:
            user, node, p = node, node.kwargs["input"], node.kwargs["p"]
        elif _is_harmless_cast(node, base.kwargs["dtype"]) and graph.are_together(node, base):
            user, node = node, node.args[0]
        else:
            return None
    return p


def _adapter(graph: LayerGraph, base: Any, term: Any, total: Node) -> _Adapter | None:
    dtype = base.kwargs["dtype"]
    b, outer = _factor_behind(graph, term, total, dtype)
    if b is None or not same_shape(b, base):
        return None
    a, inner = _factor_behind(graph, b.kwargs["input"], b, dtype)
    if a is None or a.kwargs["dtype"] != b.kwargs["dtype"] or (p := _dropout_from(graph, base, a)) is None:
        return None
    is_wider = a.kwargs["dtype"] == torch.float32 and fake(base.kwargs["input"]).dtype == dtype
    adapter = _Adapter(a, b, outer * inner, p)
    return adapter if (a.kwargs["dtype"] == dtype or is_wider) and adapter.rank <= HIGHEST_RANK else None


def _layer(graph: LayerGraph, base: Any) -> _Layer:
    """Follows the base's result through sums and casts, as far as it last has the base's dtype."""
    found, node, adapters, dtype = _Layer(base, base, []), base, [], base.kwargs["dtype"]
    while (user := graph.only_user(node)) is not None:
        if not _is_harmless_cast(user, dtype):
            terms = [term for own, term in graph.operands(user, "add", user) if own is node]
            if not terms or (adapter := _adapter(graph, base, terms[0], user)) is None:
                break
            adapters.append(adapter)
        node = user
        if adapters and fake(node).dtype == dtype:
            found = _Layer(node, base, list(adapters))
    return found


def _bundles(layers: list[_Layer]) -> list[dict[int, _Adapter]]:
    """Each has its adapters by their layers."""
    bundles: list[dict[int, _Adapter]] = []
    for index, layer in enumerate(layers):
        for adapter in layer.adapters:
            for bundle in bundles:
                has_room = len(bundle) < LARGEST_BUNDLE
                if has_room and index not in bundle and next(iter(bundle.values())).kind == adapter.kind:
                    bundle[index] = adapter
                    break
            else:
                bundles.append({index: adapter})
    return bundles


def _replace(graph: LayerGraph, layers: list[_Layer]) -> None:
    factors, described, rates = [], [], []
    for bundle in _bundles(layers):
        members = list(bundle.values())
        factors += [one.a.kwargs["weight"] for one in members] + [one.b.kwargs["weight"] for one in members]
        described.append((tuple(bundle), tuple(one.scale for one in members), members[0].a.kwargs["dtype"]))
        rates.append(members[0].p * 1.0)
    first, bases = layers[0].result, [layer.base for layer in layers]
    parts = {name: bases[0].kwargs[name] for name in ("input", "dtype")}
    parts |= {"factors": tuple(factors), "bundles": tuple(described), "p": tuple(rates) if any(rates) else ()}
    weights, biases = (tuple(base.kwargs[name] for base in bases) for name in ("weight", "bias"))
    step = graph.step(first, adapted_layers, weights=weights, biases=biases, **parts)
    step.meta.update(paths=[module_of(base) for base in bases], without_fp8=bases[0].meta.get("without_fp8"))
    graph.note("LoRA", *(layer.result for layer in layers))
    results = [graph.result(step, index, fake(layer.result)) for index, layer in enumerate(layers)]
    for layer, result in zip(layers, results, strict=True):
        graph.replace(layer.result, result)


def adapters(graph: LayerGraph) -> None:
    """Adapted layers on one input become one step, together with the plain layers on that input."""
    layers = [_layer(graph, step) for step in graph.steps(linear)]
    factors = {step for layer in layers for step in layer.steps()[1:]}
    families: dict[Any, list[_Layer]] = collections.defaultdict(list)
    for layer in sorted(layers, key=lambda layer: layer.result):
        if layer.adapters or layer.base not in factors:
            base = layer.base
            kind = base.kwargs["dtype"], base.meta["region"], stands_apart(graph, base, layer.result)
            families[base.kwargs["input"], kind].append(layer)
    for waiting in families.values():
        while any(layer.adapters for layer in waiting):
            ready = [layer for layer in waiting if _hoist_parameters(graph, layer, waiting[0].result)]
            waiting = [layer for layer in waiting if layer not in ready]
            if any(layer.adapters for layer in ready):
                _replace(graph, ready)


def _hoist_parameters(graph: LayerGraph, layer: _Layer, before: Node) -> bool:
    parameters = [step.kwargs[name] for step in layer.steps() for name in ("weight", "bias")]
    return all(graph.hoist(parameter, before) for parameter in parameters if parameter is not None)


def gated_inputs(graph: LayerGraph) -> None:
    for step in graph.steps(adapted_layers):
        given: Any = step.kwargs
        gated = given["input"]
        if is_step(gated, gate) and graph.feeds_only(gated, step) and not gated.kwargs.get("p"):
            if len(given["weights"]) == 1 and all(fake(part).dtype == given["dtype"] for part in gated.all_input_nodes):
                graph.note("gated MLP", gated, step)
                graph.update(step, **{name: gated.kwargs[name] for name in ("input", "up", "activation")})
