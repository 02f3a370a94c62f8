"""Wide linear layers become FP8 steps, which absorb the norm before them and the activation between two of them."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step, module_of
from torchweld._accelerate.graph.shapes import fake
from torchweld._accelerate.patterns.fp8_choice import DECLINED, LAYERS, experts_take_fp8, parameters_of, takes_fp8
from torchweld._accelerate.steps.attention import attention, multi_head_context
from torchweld._accelerate.steps.elementwise import activate, gate
from torchweld._accelerate.steps.experts import experts_down, routed_experts
from torchweld._accelerate.steps.fp8 import fp8_layers, weight_copies
from torchweld._accelerate.steps.linear import gated_linear, project
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._accelerate.steps.norms import norm
from torchweld._ops.dense.experts.api import is_transposed
from torchweld._ops.dense.fp8.copies import Copies


def fp8_products(graph: LayerGraph) -> None:
    if not graph.options.fp8:
        return
    for step in graph.steps(multi_head_context):
        _separate_projection(graph, step)
    for step in [step for step in graph.steps(*LAYERS) if takes_fp8(graph, step)]:
        if step.target is adapted_layers:
            graph.update(step, fp8=True)
        else:
            _convert(graph, step)
    for step in graph.steps(routed_experts, experts_down):
        if experts_take_fp8(graph, step):
            graph.update(step, fp8=True)
    for absorb in (_absorb_earlier_layers, _absorb_norm):
        for step in graph.steps(fp8_layers):
            absorb(graph, step)
    if not graph.options.is_sharded:
        _keep_copies(graph)


def _separate_projection(graph: LayerGraph, step: Node) -> None:
    """Gives the input projection of torch's self-attention a step of its own."""
    given: Any = step.kwargs
    input, weight = given["query"], given["weights"][0]
    if weight is None or given["key"] is not input or given["value"] is not input:
        graph.declined[module_of(step)] = DECLINED + "the inputs of torch's attention are converted only if all are one"
        return
    dtype, width = fake(_results(step)[0]).dtype, int(fake(weight).shape[1])
    projection = graph.step(
        step, project, input=input, weights=(weight,), biases=(given["bias"],), widths=(width,) * 3, dtype=dtype,
        one_product=True,
    )  # fmt: skip
    parts = (graph.result(projection, index, fake(input).to(dtype)) for index in range(3))
    graph.update(step, **dict(zip(("query", "key", "value"), parts, strict=True)), weights=None, bias=None)


def _results(step: Node) -> dict[Any, Node]:
    return {user.args[1]: user for user in step.users}


def _is_from_attention(node: Node) -> bool:
    while ops.op_of(node) in ops.VIEWS | {"contiguous"}:
        node = ops.source_of(node)
    return is_step(node, attention, multi_head_context)


def _convert(graph: LayerGraph, step: Node) -> None:
    given: Any = step.kwargs
    input, dtype = given["input"], given["dtype"]
    if step.target is gated_linear:
        parts = {name: given[name] for name in ("input", "up", "activation", "p")}
        value = fake(input)[..., : fake(given["weight"]).shape[1]].to(dtype).contiguous()
        input = graph.step(step, gate, value, **parts, out_dtype=dtype)
    new = graph.step(
        step, fp8_layers, input=input, **parameters_of(step), dtype=dtype, one_product=given.get("one_product", False),
        returns_input=given.get("passthrough", False), keeps_input=_is_from_attention(input),
    )  # fmt: skip
    for index, old in (_results(step) if step.target is project else {0: step}).items():
        result = graph.result(new, index, fake(old))
        if index == 0 and given.get("relu"):
            result = graph.step(old, activate, fake(old), input=result, activation="relu", out_dtype=dtype)
        graph.replace(old, result)


def _hidden_source(graph: LayerGraph, middle: Node) -> tuple[Any, dict[str, Any]]:
    """The FP8 step whose results only this activation takes, and its parameters with the gate's first."""
    parts: Any = [part for name in ("input", "up") if (part := middle.kwargs.get(name)) is not None]
    first = parts[0].args[0] if ops.op_of(parts[0]) == "getitem" else None
    if not is_step(first, fp8_layers) or "last" in first.kwargs:  # type: ignore[union-attr]
        return None, {}
    given: Any = first.kwargs  # type: ignore[union-attr]
    if not all(part in first.users and graph.feeds_only(part, middle) for part in parts):  # type: ignore[union-attr]
        return None, {}
    order = [part.args[1] for part in parts]
    if sorted(order) != list(range(len(given["widths"]))) or len(given["weights"]) != len(parts):
        return None, {}
    parameters = {name: tuple(given[name][index] for index in order) for name in ("weights", "biases")}
    if (bias := middle.kwargs.get("bias")) is not None:
        if given["biases"][0] is not None:
            return None, {}
        parameters["biases"] = (bias,)
    return first, parameters


def _can_wait(graph: LayerGraph, earlier: Node, result: Node | None, step: Node) -> bool:
    """Whether the step may do an earlier one's work, of which this result goes elsewhere."""
    return graph.are_together(earlier, step) and (result is None or all(user > step for user in result.users))


def _absorb_earlier_layers(graph: LayerGraph, step: Node) -> None:
    given: Any = step.kwargs
    middle = given["input"]
    if len(given["widths"]) > 1 or given["returns_input"]:
        return
    if not is_step(middle, activate, gate) or not graph.feeds_only(middle, step):
        return
    first, parameters = _hidden_source(graph, middle)
    if first is None or first.kwargs["dtype"] != given["dtype"]:
        return
    passed = _results(first).get(-1)
    if _can_wait(graph, first, passed, step):
        last = {"activation": middle.kwargs["activation"], "gated": middle.target is gate}
        last |= {"weight": given["weights"][0], "bias": given["biases"][0]}
        p = middle.kwargs.get("p")
        graph.update(step, **first.kwargs | parameters, last=last, p=(0.0, p) if p else None)
        if passed is not None:
            graph.replace(passed, graph.result(step, -1, fake(passed)))
        graph.sweep([middle])


def _absorb_norm(graph: LayerGraph, step: Node) -> None:
    given: Any = step.kwargs
    normed = given["input"]
    earlier = normed.args[0] if ops.op_of(normed) == "getitem" and normed.args[1] == 0 else None
    if not is_step(earlier, norm) or given["returns_input"] or not graph.feeds_only(normed, step):
        return
    options, results = earlier.kwargs, _results(earlier)  # type: ignore[union-attr, arg-type]
    if options["dims"] > 1 or len(results) < len(earlier.users) or 2 in results:  # type: ignore[union-attr]
        return
    if not _can_wait(graph, earlier, total := results.get(1), step):  # type: ignore[arg-type]
        return
    parts = {name: options.get(name) for name in ("eps", "center", "weight", "bias", "input_bias")}
    parts |= {"unit_offset": bool(options.get("unit_offset"))}
    parts |= {"shares_gradient": not options.get("owns_residual_gradient")}
    p = options.get("p", 0.0), (given.get("p") or (0.0, 0.0))[1]
    inputs = {name: options[name] for name in ("input", "residual") if name in options}
    graph.update(step, **inputs, norm=parts, p=p if any(p) else None, returns_input=total is not None)
    if total is not None:
        graph.replace(total, graph.result(step, -1, fake(total)))


def _stack_of(weights: Sequence[Node]) -> tuple[tuple[Node, ...], bool] | None:
    """The graph's inputs that these weights are, and whether they are those transposed."""
    transposed = ops.permutation_of(weights[0]) == (1, 0)
    if any((ops.permutation_of(weight) == (1, 0)) != transposed for weight in weights):
        return None
    sources = tuple(weight.all_input_nodes[0] if transposed else weight for weight in weights)
    return (sources, transposed) if all(source.op == "placeholder" for source in sources) else None


def _stack_of_experts(weight: Node) -> tuple[tuple[Node, ...], bool] | None:
    """Their copies follow the order of memory, whichever way the step takes them."""
    source = weight.all_input_nodes[0] if ops.permutation_of(weight) == (0, 2, 1) else weight
    return ((source,), is_transposed(fake(source))) if source.op == "placeholder" else None


def _keep_copies(graph: LayerGraph) -> None:
    uses: list[Any] = []
    for step in graph.steps(fp8_layers, adapted_layers, routed_experts):
        given: Any = step.kwargs
        if step.target is routed_experts and given.get("fp8"):
            uses += [
                (step, f"{name}_copies", _stack_of_experts(given[f"{name}_weight"])) for name in ("gate_up", "down")
            ]
        elif step.target is fp8_layers or given.get("fp8"):
            uses.append((step, "copies", _stack_of(given["weights"])))
        if "last" in given:
            uses.append((step, "last_copies", _stack_of([given["last"]["weight"]])))
    if not (uses := [use for use in uses if use[2] is not None]):
        return
    first, count = uses[0][0], len(Copies._fields)
    copies = graph.step(first, weight_copies, stacks=tuple(stack for _, _, stack in uses))
    for place, (step, name, _) in enumerate(uses):
        fields = (graph.call(first, operator.getitem, copies, place * count + field) for field in range(count))
        graph.update(step, **{name: tuple(fields)})
