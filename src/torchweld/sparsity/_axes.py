"""Finds which axes of a model's tensors must be reordered together, and which must stay as they are.

An axis is a value and a dimension. A rule lists the sets of axes along which an op treats every position alike. Each
axis that no rule lists is pinned, so an unknown op stops a permutation and never breaks one.
"""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweld._core.backend import forcing_reference

_Ties = Iterable[Sequence[tuple[Any, int]]]
_PINNED = "pinned"


def _shape(value: Any) -> Sequence[int]:
    example = value.meta.get("val") if isinstance(value, Node) else None
    return example.shape if isinstance(example, Tensor) else ()


def _broadcast(node: Node, args: dict[str, Any]) -> _Ties:
    for dim, size in enumerate(_shape(node), -len(_shape(node))):
        long_enough = (value for value in (node, *node.all_input_nodes) if len(_shape(value)) >= -dim)
        yield [(value, dim) for value in long_enough if _shape(value)[dim] == size]


def _convolution(node: Node, args: dict[str, Any]) -> _Ties:
    input, weight, bias = args["input"], args["weight"], args["bias"]
    dim = 1 - len(_shape(weight))
    if args["groups"] == 1:
        return [(input, dim), (weight, 1)], [(node, dim), (weight, 0), (bias, 0)]
    depthwise = args["groups"] == _shape(input)[dim] == _shape(node)[dim]
    return [[(input, dim), (node, dim), (weight, 0), (bias, 0)]] if depthwise else []


def _linear(node: Node, args: dict[str, Any]) -> _Ties:
    input, weight = args["input"], args["weight"]
    if len(_shape(weight)) != 2:
        return []
    leading = [[(input, dim), (node, dim)] for dim in range(len(_shape(node)) - 1)]
    return [(input, -1), (weight, 1)], [(node, -1), (weight, 0), (args["bias"], 0)], *leading


def _per_channel(node: Node, args: dict[str, Any]) -> _Ties:
    input, *vectors = node.all_input_nodes
    return [[(input, 1), (node, 1), *((vector, 0) for vector in vectors)]]


def _windowed(node: Node, args: dict[str, Any]) -> _Ties:
    spatial = int(next(letter for letter in str(node.target) if letter.isdigit()))
    return [[(node.args[0], dim), (node, dim)] for dim in range(len(_shape(node)) - spatial)]


def _padding(node: Node, args: dict[str, Any]) -> _Ties:
    return [[(node.args[0], dim), (node, dim)] for dim in range(len(_shape(node)) - len(args["pad"]) // 2)]


def _reduction(node: Node, args: dict[str, Any]) -> _Ties:
    input, dims = node.args[0], len(_shape(node.args[0]))
    reduced = {dim % max(dims, 1) for dim in args.get("dim") or range(dims)}
    kept = [dim for dim in range(dims) if dim not in reduced]
    places = kept if args.get("keepdim") else range(len(kept))
    return *([(input, dim), (node, place)] for dim, place in zip(kept, places, strict=True)), *(
        [(input, dim)] for dim in reduced
    )


def _reshape(node: Node, args: dict[str, Any]) -> _Ties:
    """An axis survives where it has the same size and the same count of elements after it."""
    before, after = (
        {(size, math.prod(shape[dim + 1 :])): dim for dim, size in enumerate(shape) if size > 1}
        for shape in (_shape(node.args[0]), _shape(node))
    )
    return [[(node.args[0], before[key]), (node, after[key])] for key in before.keys() & after.keys()]


def _permute(node: Node, args: dict[str, Any]) -> _Ties:
    dims = list(args.get("dims") or range(len(_shape(node))))
    if "dim0" in args and dims:
        dims[args["dim0"]], dims[args["dim1"]] = dims[args["dim1"]], dims[args["dim0"]]
    return [[(node.args[0], dim), (node, place)] for place, dim in enumerate(dims)]


def _embedding(node: Node, args: dict[str, Any]) -> _Ties:
    return [[(args["weight"], 1), (node, -1)]]


def _reads_no_values(node: Node, args: dict[str, Any]) -> _Ties:
    return [[(value, dim)] for value in (node, *node.all_input_nodes) for dim in range(len(_shape(value)))]


_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool", "upsample_nearest")
_RULES: dict[str, Callable[[Node, dict[str, Any]], _Ties]] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("batch_norm", "instance_norm"), _per_channel),
    **dict.fromkeys((f"{name}{dims}d" for name in _POOLS for dims in (1, 2, 3)), _windowed),
    **dict.fromkeys(("mean", "sum", "amax"), _reduction),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose"), _permute),
    **dict.fromkeys(("_assert_tensor_metadata", "sym_size"), _reads_no_values),
    # These treat every position of an axis alike, although torch does not tag them all as pointwise.
    **dict.fromkeys(("layer_norm", "rms_norm", "dropout", "to", "contiguous", "detach", "expand"), _broadcast),
    **dict.fromkeys(
        ("relu", "relu6", "leaky_relu", "gelu", "silu", "hardtanh", "hardswish", "hardsigmoid"), _broadcast
    ),
    "linear": _linear,
    "embedding": _embedding,
    "pad": _padding,
    "upsample_bilinear2d": _windowed,
}


def _ties(node: Node) -> _Ties:
    op: Any = node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten" or op is torch.ops.aten.view.dtype:
        return []
    rule = _RULES.get(op._opname.rstrip("_"), _broadcast if torch.Tag.pointwise in op.tags else None)
    if rule is None:
        return []
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return rule(node, defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs))


class Axes:
    """Disjoint sets of axes. A parameter's or a buffer's axes are the same in every trace."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self.reached: set[Tensor] = set()

    def _root(self, axis: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents[parent]
        return axis

    def _tie(self, axes: Iterable[Hashable]) -> None:
        for first, second in itertools.pairwise(axes):
            self._parents[self._root(second)] = self._root(first)

    def trace(self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
        with forcing_reference():
            program = torch.export.export(model, args, kwargs, strict=False)
        signature = program.graph_signature
        stored: dict[str, Tensor] = {
            name: model.get_parameter(path) for name, path in signature.inputs_to_parameters.items()
        }
        stored |= {name: model.get_buffer(path) for name, path in signature.inputs_to_buffers.items()}

        def axes_of(value: Node) -> set[tuple[Any, int]]:
            return {(value, dim) for dim in range(len(_shape(value)))}

        for node in program.graph.nodes:
            if node.op == "placeholder" and node.name in stored:
                if node.users:
                    self.reached.add(stored[node.name])
                for axis in axes_of(node):
                    self._tie([axis, (id(stored[node.name]), axis[1])])
                continue
            unlisted = set().union(*map(axes_of, (node, *node.all_input_nodes)))
            listed = [[(value, dim % len(_shape(value))) for value, dim in tie if _shape(value)] for tie in _ties(node)]
            for tie in listed:
                self._tie(tie)
            self._tie([_PINNED, *unlisted.difference(*listed)])

    def free_sets(self, tensors: Iterable[Tensor]) -> list[list[tuple[Tensor, int]]]:
        """These tensors' axes, in the sets that may each be reordered as one."""
        sets = collections.defaultdict(list)
        for tensor in tensors:
            for dim in range(tensor.dim() if tensor in self.reached else 0):
                sets[self._root((id(tensor), dim))].append((tensor, dim))
        return [axes for root, axes in sets.items() if root != self._root(_PINNED)]
