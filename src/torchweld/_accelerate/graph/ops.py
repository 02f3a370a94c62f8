"""Names a node's operation, however the model spelled it: `a + b`, `torch.add(a, b)` and `a.add_(b)` are all "add"."""

import types
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchweld._accelerate.graph.shapes import fake, same_sizes

_TORCH_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator"}
_IN_PLACE_OPERATORS = {
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ipow",
    "imatmul",
    "ifloordiv",
    "imod",
    "iand",
    "ior",
    "ixor",
}
_SYNONYMS = {
    "truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg",
    "concat": "cat", "concatenate": "cat", "swapaxes": "transpose", "swapdims": "transpose", "moveaxis": "movedim",
    "scaled_dot_product_attention": "sdpa",
}  # fmt: skip
CASTS = {"to", "float", "half", "bfloat16", "type", "type_as"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze"}
PERMUTES = {"permute", "transpose", "movedim", "t", "T", "mT"}
SPLITS = {"chunk", "split", "unbind", "tensor_split"}
VIEWS = RESHAPES | PERMUTES | SPLITS | {"getitem", "narrow", "select", "expand"}
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}


def _spelling(node: Node) -> str:
    target: Any = node.target
    if node.op == "call_method":
        return target
    if node.op != "call_function":
        return ""
    if target is getattr:
        return str(node.args[1])
    if target is torch.ops.aten.mT or target is torch.ops.aten.numpy_T:  # How newer versions spell the attributes.
        return target.__name__.removeprefix("numpy_")
    # A function that wraps torch's has its name, and may do anything.
    if getattr(target, "__module__", None) in _TORCH_MODULES and not hasattr(target, "__wrapped__"):
        return getattr(target, "__name__", "")
    return ""


def op_of(node: Any) -> str:
    """Empty for anything that is not one of torch's operations."""
    if not isinstance(node, Node):
        return ""
    name = _spelling(node).strip("_")
    name = name[1:] if name in _IN_PLACE_OPERATORS else name
    return _SYNONYMS.get(name, name)


def is_in_place(node: Node) -> bool:
    """Whether it writes to its first argument."""
    name = _spelling(node)
    if name.strip("_") in _IN_PLACE_OPERATORS or name.strip("_") == "setitem":
        return True
    if name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_", "is_"):
        return True
    parameters = getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    return bool((dict(zip(parameters, node.args, strict=False)) | node.kwargs).get("inplace"))


def bind(node: Node, *required: str, **optional: Any) -> Any:
    """The node's arguments by these names, which are in torch's order; None if it has any other."""
    names = [*required, *optional]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(names) or not set(required) <= given.keys() <= set(names):
        return None
    return types.SimpleNamespace(**optional | given)


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(fake(value), Tensor)


def is_float(value: Any) -> bool:
    """Whether it is a tensor of a dtype for which there are kernels."""
    return is_tensor(value) and fake(value).dtype in (torch.float32, torch.float16, torch.bfloat16)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def source_of(node: Any) -> Any:
    """Its first argument."""
    return node.args[0] if node.args else node.kwargs.get("input")


def is_cast(node: Any) -> bool:
    """Whether it only changes one floating-point dtype to another. `prepare` spells all of those alike."""
    if op_of(node) != "to" or len(node.args) != 2 or node.kwargs or not isinstance(node.args[1], torch.dtype):
        return False
    return is_float(node) and is_float(node.args[0])


def is_row_reshape(node: Any) -> bool:
    """Whether it regroups the leading dimensions, and keeps the last."""
    if op_of(node) not in RESHAPES or not is_tensor(node) or not is_tensor(source := source_of(node)):
        return False
    before, after = fake(source), fake(node)
    return before.dtype == after.dtype and before.dim() > 0 and same_sizes(before.shape[-1:], after.shape[-1:])


def permutation_of(node: Any) -> tuple[int, ...] | None:
    """The argument of `permute` that does what the node does."""
    if op_of(node) not in PERMUTES or not is_tensor(node) or is_in_place(node) or len(node.all_input_nodes) != 1:
        return None
    # Each size names its dimension.
    marked = torch.empty([size + 2 for size in range(fake(node).dim())], device="meta")
    return tuple(size - 2 for size in run_on(node, {node.all_input_nodes[0]: marked}).shape)


def run_on(node: Node, values: dict[Node, Any]) -> Any:
    """Runs the node on these values of its inputs."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    target: Any = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)


def storage_of(node: Node) -> int | None:
    """Nodes with the same are views of one another."""
    value = fake(node)
    tensor = value[0] if isinstance(value, tuple | list) and value and op_of(node) in SPLITS else value
    return tensor.untyped_storage()._cdata if isinstance(tensor, Tensor) and tensor.layout == torch.strided else None
