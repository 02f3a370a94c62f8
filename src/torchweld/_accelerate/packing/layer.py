"""The packed form of one program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchweld._accelerate.body import Body, ancestors, extract, is_argument
from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import fake, inverse, is_dense, memory_order, static
from torchweld._accelerate.packing import Unpackable
from torchweld._accelerate.packing.attention import replace_attention
from torchweld._accelerate.packing.axes import Axes, Follower
from torchweld._accelerate.packing.tokens import Tokens
from torchweld._accelerate.steps.layout import restride


class _Output(NamedTuple):
    """How the rows of one of the body's results become the tensor that the model expects."""

    is_flat: bool
    features: tuple[int, ...]
    permutation: tuple[int, ...]
    order: tuple[int, ...] | None  # In memory, unless the tokens come first there anyway.

    def shape(self, out: Tensor, tokens: Tokens) -> Tensor:
        if self.is_flat or len(self.features) != 1:
            out = out.view(*([-1] if self.is_flat else tokens.shape), *self.features)
        if self.permutation:
            out = out.permute(self.permutation)
        return out if self.order is None else restride(out, self.order, inverse(self.order))


def _copy_of(source: LayerGraph) -> tuple[LayerGraph, dict[Any, Node]]:
    """The copy, and the original of each of its nodes."""
    graph, copies = Graph(source.fx.owning_module), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(source.fx, copies)).meta.update(region=0, module=[])
    return LayerGraph(graph, source.options), {copy: original for original, copy in copies.items()}


def _masking(graph: Graph, hidden: Node, mask: Node | None) -> Any:
    """A mask that the layer is given is read once for all layers. One that it computes would cost a sync in each."""
    nodes = ancestors([mask] if mask else [])
    computed = (node for node in nodes if ops.is_tensor(node) and node.op != "placeholder")
    if hidden in nodes or any(ops.op_of(node) not in ops.VIEWS for node in computed):
        raise Unpackable("it works out its own attention mask or bias")
    return extract(graph, graph.find_nodes(op="placeholder"), nodes, [hidden, mask])


def _hidden_states(graph: LayerGraph) -> Node:
    for node in graph.fx.find_nodes(op="placeholder"):
        if is_argument(node) and ops.is_float(node) and fake(node).dim() == 3:
            if static(fake(node).shape[1]) == 1 or not static(fake(node).shape[2]):
                break
            return node
    raise Unpackable("it does not take sequences as [batch, length, width]")


def _new_input(graph: LayerGraph, name: str, value: Any) -> Node:
    with graph.fx.inserting_after(graph.fx.find_nodes(op="placeholder")[-1]):
        node = graph.fx.placeholder(name)
    node.meta.update(is_argument=True, example_value=value, region=0, module=[])
    return node


class PackedLayer:
    """
    Attributes:
        body: Its prologue takes the program's inputs, then the `Tokens` and attention's ranges. Its first input is
            the hidden states. That, and each result, is a matrix with a row for each token.
        masking: From the program's inputs to the hidden states and attention's mask.
    """

    def __init__(self, padded: LayerGraph) -> None:
        graph, originals = _copy_of(padded)
        if any(node.meta["region"] for node in padded.fx.nodes):
            raise Unpackable("it changes autocast or grad mode")
        hidden = _hidden_states(graph)
        tokens = _new_input(graph, "tokens", None)
        ranges = _new_input(graph, "ranges", fake(hidden).new_empty(4, 1, dtype=torch.int32))
        mask, self.is_causal = replace_attention(graph, ranges)
        self.masking = _masking(padded.fx, originals[hidden], originals.get(mask))
        for step in graph.steps(restride):  # Each result gets its strides when it is unpacked.
            graph.replace(step, step.kwargs["input"])  # type: ignore[arg-type]
        follower = Follower(hidden)
        tables: dict[Any, Node] = {}
        for table, user, axes in follower.tables:
            if (table, axes) not in tables:
                tables[table, axes] = graph.call(user, "table", tokens, table, *axes, value=fake(table))
            user.replace_input_with(table, tables[table, axes])
        self._outputs = self._return_rows(graph, follower.axes)
        row = graph.call(ranges.next, "unsqueeze", hidden, 0, value=fake(hidden))
        hidden.replace_all_uses_with(row, delete_user_cb=lambda user: user is not row)
        graph.sweep(list(reversed(graph.fx.nodes)))
        inside = follower.axes.keys() | {row}
        others = [node for node in graph.fx.nodes if node not in inside and node.op != "output"]
        outside = [node for node in others if any(map(is_argument, ancestors([node])))]
        self.body = Body(graph.fx, outside, [hidden])

    @staticmethod
    def _return_rows(graph: LayerGraph, found: dict[Node, Axes]) -> list[_Output]:
        end, rows, outputs = graph.fx.output_node(), [], []
        results: Any = end.args[0]
        for node in results:
            if node not in found or not ops.is_float(node):
                raise Unpackable("it returns something that is not one vector for each token")
            value, rank = fake(node), fake(node).dim()
            leading = [axis % rank for axis in found[node] if axis is not None]
            order = (*leading, *(dim for dim in memory_order(value) if dim not in leading))
            features = tuple(static(value.shape[dim]) or 0 for dim in order[len(leading) :])
            if not all(features):
                raise Unpackable("it returns something that is not one vector for each token")
            ordered = graph.call(end, "permute", node, order, value=value)
            rows.append(graph.call(end, "reshape", ordered, (-1, torch.Size(features).numel()), value=value))
            found[ordered] = found[rows[-1]] = found[node]
            wanted = memory_order(value) if is_dense(value) and memory_order(value) != order else None
            outputs.append(
                _Output(len(leading) == 1, features, inverse(order) if order != tuple(range(rank)) else (), wanted)
            )
        end.args = (tuple(rows),)
        return outputs

    def shaped(self, rows: Sequence[Tensor], tokens: Tokens) -> list[Tensor]:
        """The layer's results, from a row for each position of the padded batch."""
        return [output.shape(matrix, tokens) for output, matrix in zip(self._outputs, rows, strict=True)]
