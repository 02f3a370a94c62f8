"""Puts Dynamo's graph into the form that patterns expect, without changing what it does."""

import collections
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, module_path
from torchweld._accelerate.graph.shapes import fake, is_dense
from torchweld._accelerate.options import Options

MODE_CHANGES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
# Dynamo keeps one example for each tensor, so after these it is wrong for the earlier nodes.
_CHANGES_TENSOR = {
    "t", "transpose", "swapaxes", "squeeze", "unsqueeze", "resize", "resize_as", "set", "as_strided", "detach",
    "requires_grad",
}  # fmt: skip
_ARITHMETIC = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}
_UNARY = ("relu", "relu6", "silu", "hardswish", "hardtanh", "leaky_relu", "dropout")
_FACTORIES = {"new_empty": torch.empty, "new_zeros": torch.zeros, "new_ones": torch.ones}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d")


def prepare(graph: Graph, options: Options) -> LayerGraph:
    layer, region = LayerGraph(graph, options), 0
    for node in graph.nodes:
        region += has_no_value(node)
        node.meta.update(region=region, module=module_path(node))
        if node.op == "placeholder":
            node.meta["is_argument"] = str(node.target).startswith(("L_args_", "L_kwargs_")) or not ops.is_tensor(node)
    if any(ops.is_in_place(node) and ops.op_of(node) in _CHANGES_TENSOR for node in graph.nodes):
        for node in graph.nodes:
            node.meta["overwritten"] = True
        return layer
    for node in list(graph.nodes):
        if not node._erased:
            _forget_metadata_use(layer, node)
    for node in list(graph.nodes):
        if not node._erased and _does_nothing(node):
            layer.replace(node, ops.source_of(node))
    layer.sweep(list(reversed(graph.nodes)))
    _follow_writes(layer)
    return layer


def has_no_value(node: Node) -> bool:
    """Whether it is called for an effect on what follows, such as entering autocast."""
    if node.op not in ("call_function", "call_method") or fake(node) is not None or ops.is_in_place(node):
        return False
    name = getattr(node.target, "__name__", str(node.target))
    checks = "assert" in name or "check" in name or "constrain" in name or "log_api_usage" in name
    return not checks and getattr(node.target, "__module__", "") != "_operator"


def _forget_metadata_use(layer: LayerGraph, node: Node) -> None:
    """Asking a tensor for its size or dtype would keep a pattern from absorbing it."""
    name, value = ops.op_of(node), fake(node)
    if isinstance(value, torch.SymInt) and name in ("size", "getitem", "numel"):
        if isinstance(size := layer.size(node, value), Node):
            layer.replace(node, size)
        elif size is not None:  # It began as a symbol, and a later operand of fixed size pinned it.
            for user in [user for user in node.users if user.op != "output"]:
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: size if arg is node else arg)
    elif isinstance(value, torch.Size) and name == "size":
        if None not in (sizes := tuple(layer.size(node, size) for size in value)):
            for user in [user for user in node.users if ops.op_of(user) in ops.RESHAPES]:
                user.args = tuple(sizes if arg is node else arg for arg in user.args)
    elif name in ("view_as", "reshape_as") and ops.is_tensor(node) and node.args:
        if None not in (sizes := tuple(layer.size(node, size) for size in value.shape)):
            layer.replace(node, layer.call(node, name.removesuffix("_as"), node.args[0], sizes, value=value))
    elif name in _FACTORIES and isinstance(value, Tensor) and not node.kwargs.keys() - {"dtype", "device"}:
        layer.replace(
            node,
            layer.call(node, _FACTORIES[name], *node.args[1:], value=value, dtype=value.dtype, device=value.device),
        )
    elif (
        name in ops.CASTS and isinstance(value, Tensor) and not node.kwargs.keys() - {"dtype", "device", "non_blocking"}
    ):
        if (
            len(node.args) <= 3
            and not any(arg is True for arg in node.args)
            and fake(node.args[0]).device == value.device
        ):
            layer.replace(node, layer.call(node, "to", node.args[0], value.dtype, value=value))


def _does_nothing(node: Node) -> bool:
    """Whether torch returns the first argument itself."""
    if ops.op_of(node) == "to" and len(node.args) == 2 and not node.kwargs and ops.is_tensor(node):
        return node.args[1] == fake(node.args[0]).dtype  # type: ignore[arg-type]
    if ops.op_of(node) in _DROPOUTS and (call := ops.bind(node, "input", p=0.5, training=True, inplace=False)):
        return call.training is False or (ops.is_number(call.p) and call.p == 0)
    return False


def _written(node: Node) -> list[Node]:
    """The tensors that the node may write to."""
    if node.op not in ("call_function", "call_method") or has_no_value(node):
        return []
    if not ops.op_of(node):
        schema = getattr(node.target, "_schema", None)
        return node.all_input_nodes if schema is None or schema.is_mutable else []
    found: list[Node] = []
    first = ops.source_of(node) if ops.is_in_place(node) else None
    map_arg((first, node.kwargs.get("out")), found.append)
    return found


def _follow_writes(layer: LayerGraph) -> None:
    """Makes a write that nothing else can see an ordinary operation, and marks the values that other writes change."""
    place = {node: index for index, node in enumerate(layer.fx.nodes)}
    aliases: dict[int | None, list[Node]] = collections.defaultdict(list)
    for node in list(layer.fx.nodes):
        storage = ops.storage_of(node)
        for target in _written(node):
            if (shared := ops.storage_of(target)) is None:
                continue
            if shared == storage and ops.is_in_place(node):  # It returns the tensor that it changed.
                target.replace_all_uses_with(node, delete_user_cb=lambda user, node=node: place[user] > place[node])  # type: ignore[misc]
                earlier = aliases[shared]
                unseen = all(place[user] <= place[node] for alias in earlier for user in alias.users)
                own = all(alias.op not in ("placeholder", "get_attr") for alias in earlier)
                together = all(alias.meta["region"] == node.meta["region"] for alias in earlier)
                if unseen and own and together and _stop_writing(node, target):
                    earlier.clear()
                    continue
            for alias in aliases[shared]:
                alias.meta["overwritten"] = True
        aliases[storage].append(node)


def _stop_writing(node: Node, target: Node) -> bool:
    name = ops.op_of(node)
    if not (ops.is_float(node) and is_dense(fake(target)) and node.args and node.args[0] is target):
        return False
    if name in _ARITHMETIC and len(node.args) == 2:
        other: Any = node.args[1]
        if ops.is_tensor(other) and torch.result_type(fake(target), fake(other)) != fake(target).dtype:
            return False
        node.op, node.target = "call_function", _ARITHMETIC[name]  # type: ignore[assignment]
        return True
    if name == "scatter" and node.op == "call_method":  # How routers mark their groups of experts.
        node.target = name
        return True
    if name not in _UNARY or (name == "dropout" and node.target is not F.dropout):
        return False
    node.op, node.target = "call_function", getattr(F, name)
    node.args = node.args[:-1] if node.args[-1] is True and ops.is_in_place(node) and not node.kwargs else node.args
    node.kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
    return True
