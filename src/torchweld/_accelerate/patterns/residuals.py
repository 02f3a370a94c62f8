"""Residual sums, with the branch's bias, dropout, layer scale and drop path, and the norm that follows."""

from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import (
    Order,
    fake,
    is_contiguous,
    is_dense,
    memory_order,
    only_axis,
    same_shape,
    static,
)
from torchweld._accelerate.patterns.feed_forward import is_dropout, take_bias
from torchweld._accelerate.steps.elementwise import add_residual
from torchweld._accelerate.steps.linear import linear
from torchweld._accelerate.steps.norms import norm

_SCALES = {"gain", "sample_scale", "factor"}


class _Branch:
    """One operand of a sum, followed back to where it was made.

    Attributes:
        input: Where the walk ended.
        order: Permutes the input so that it lines up with the sum, seen in the sum's order in memory.
        parts: What it passed, as arguments of `add_residual`.
    """

    def __init__(self, graph: LayerGraph, total: Node, operand: Node, order: Order) -> None:
        self.input, self.order = operand, order
        self.parts: dict[str, Any] = {}
        user = total
        while graph.feeds_only(self.input, user) and (earlier := self._pass(graph, self.input)):
            user, self.input = self.input, earlier
        self.ends_in_layer = is_step(self.input, linear) and graph.feeds_only(self.input, user)

    def _pass(self, graph: LayerGraph, node: Node) -> Any:
        if permutation := ops.permutation_of(node):
            self.order = tuple(permutation[dim] for dim in self.order)
            return node.all_input_nodes[0]
        if "p" in self.parts:  # The kernels drop values before they scale them.
            return None
        if is_dropout(node):
            self.parts["p"] = node.kwargs["p"]
            return node.kwargs["input"]
        for values, scale in graph.operands(node, "mul", node):
            if ops.is_float(values) and same_shape(values, node):
                if (name := self._kind_of(scale, node)) and name not in self.parts:
                    self.parts[name] = scale
                    return values
        return None

    def _kind_of(self, scale: Any, like: Node) -> str | None:
        if ops.is_number(scale):
            return "factor"
        if not ops.is_float(scale) or fake(scale).device != fake(like).device:
            return None
        axis = only_axis(fake(scale), fake(like))
        if axis == self.order[-1]:
            return "gain"
        # Drop path's mask. With a batch of one it is a single number.
        whole_samples = fake(scale).dim() == fake(like).dim() and set(map(static, fake(scale).shape[1:])) == {1}
        first = self.order[0] == 0 or static(fake(scale).shape[0]) == 1
        return "sample_scale" if whole_samples and first and not fake(scale).requires_grad else None


def residual_sums(graph: LayerGraph) -> None:
    for node in graph.find("add"):
        pairs = graph.operands(node, "add", node)
        if not pairs or not ops.is_float(node) or fake(node).dim() < 2 or pairs[0][0] is pairs[0][1]:
            continue
        if not all(
            ops.is_float(operand) and same_shape(operand, node) and is_dense(fake(operand)) for operand in pairs[0]
        ):
            continue
        order = memory_order(fake(node))
        choices = [(_Branch(graph, node, operand, order), operand, residual) for operand, residual in pairs]
        branch, _, residual = max(
            choices, key=lambda choice: (len(choice[0].parts), choice[0].ends_in_layer, choice[1])
        )
        _replace(graph, node, branch, residual, order)


def _replace(graph: LayerGraph, node: Node, branch: _Branch, residual: Node, order: Order) -> None:
    parts = {
        name: graph.as_vector(node, part) if isinstance(part, Node) else part for name, part in branch.parts.items()
    }
    if parts.keys() & _SCALES:
        parts["dtype"] = fake(node).dtype
    step = graph.step(
        node, add_residual, fake(node).permute(order), input=graph.permuted(node, branch.input, branch.order),
        residual=graph.permuted(node, residual, order), residual_first=node.args[0] is residual, **parts,
    )  # fmt: skip
    graph.replace_permuted(node, step, order)
    if bias := take_bias(graph, step.kwargs["input"], step):
        graph.update(step, bias=bias)
    step.meta["kind"] = " + ".join(
        ["dense"] * branch.ends_in_layer
        + [
            kind
            for name, kind in (("p", "dropout"), ("gain", "layer scale"), ("sample_scale", "drop path"))
            if name in parts
        ]
        + ["residual"]
    )
    step.meta["from"] = branch.input if branch.ends_in_layer else step


def _sum_before(graph: LayerGraph, step: Node) -> Any:
    """The unscaled residual sum that the norm takes. One that the model reshapes first is done in the new shape."""
    total: Any = step.kwargs["input"]
    reshape = total if ops.is_row_reshape(total) else None
    if reshape is not None:
        total = ops.source_of(reshape)
    if not is_step(total, add_residual) or "dtype" in total.kwargs or not graph.are_together(total, step):
        return None
    operands = {name: total.kwargs[name] for name in ("input", "residual")}
    if not all(is_contiguous(fake(operand)) or operand.meta.get("loose") for operand in operands.values()):
        return None
    if reshape is None:
        return total
    shape = [graph.size(reshape, size) for size in fake(reshape).shape]
    if None in shape or not graph.feeds_only(total, reshape):
        return None
    for name, operand in operands.items():
        value = fake(reshape).to(fake(operand).dtype)
        operands[name] = graph.call(reshape, "reshape", operand, tuple(shape), value=value)
    notes = {name: total.meta[name] for name in ("kind", "from")}
    moved = graph.swap(reshape, add_residual, **total.kwargs | operands)
    moved.meta.update(notes)
    return moved


def residual_norms(graph: LayerGraph) -> None:
    for step in graph.steps(norm):
        if step.kwargs["dims"] != 1 or (total := _sum_before(graph, step)) is None:
            continue
        vectors: Any = [vector for name in ("weight", "bias") if (vector := step.kwargs.get(name))]
        if not all(graph.hoist(vector, total) for vector in vectors):
            continue
        graph.note(f"{total.meta['kind']} + norm", total.meta["from"], total, step)
        parts = {"input_bias": total.kwargs.get("bias"), "p": total.kwargs.get("p", 0.0)}
        parts |= {name: total.kwargs[name] for name in ("input", "residual")}
        step.kwargs = {**step.kwargs, **parts, "return_sum": len(total.users) > 1}
        results = list(step.users)
        total.prepend(step)
        for result in results:
            step.append(result)
        if total.users:
            graph.replace(total, graph.result(step, 1, fake(total)))
        else:
            graph.erase(total)
    for step in graph.steps(add_residual):
        graph.note(step.meta["kind"], step.meta["from"], step)
