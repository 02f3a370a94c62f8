"""Which of a graph's linear layers and experts take FP8. The report gets the reason for each of the others."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step, module_of
from torchweld._accelerate.graph.shapes import fake, is_at_least, same_shape
from torchweld._accelerate.steps.elementwise import add_residual
from torchweld._accelerate.steps.experts import routed_experts
from torchweld._accelerate.steps.linear import gated_linear, linear, project
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._accelerate.steps.norms import norm
from torchweld._ops.dense.experts import fp8_choice
from torchweld._ops.dense.fp8.api import is_worth_stacking, why_not

LAYERS = linear, project, gated_linear, adapted_layers
KIND, DECLINED = "FP8", "it runs without FP8, because "
_CHOICES = {"topk", "argmax", "sort"}


def parameters_of(step: Node) -> dict[str, Any]:
    given: Any = step.kwargs
    weights, biases = (given.get(many) or (given[one],) for one, many in (("weight", "weights"), ("bias", "biases")))
    widths = given.get("widths") or tuple(int(fake(weight).shape[0]) for weight in weights)
    return {"weights": weights, "biases": biases, "widths": widths}


def _is_residual_sum(node: Any) -> bool:
    if ops.op_of(node) == "add" and len(node.args) == 2 and all(map(ops.is_float, node.args)):
        return same_shape(*node.args)
    return is_step(node, add_residual) or (is_step(node, norm) and "residual" in node.kwargs)


def _reaches(start: Node, is_goal: Callable[[Node], bool]) -> bool:
    """Whether the layer's result gets to such a node with no other layer or residual sum on the way."""
    seen, pending = set(), list(start.users)
    while pending:
        if is_goal(node := pending.pop()):
            return True
        if node not in seen and not is_step(node, *LAYERS) and not _is_residual_sum(node):
            seen.add(node)
            pending += node.users
    return False


def _why_not(step: Node) -> str | None:
    parameters = parameters_of(step)
    first, *others = map(fake, parameters["weights"])
    dtype: Any = step.kwargs["dtype"]
    reason = why_not(first.device, dtype, int(first.shape[1]), tuple(map(int, parameters["widths"])))
    if reason is None and any(weight.dtype != first.dtype for weight in others):
        return "the layers on its input have weights of different dtypes"
    return reason


def stands_apart(graph: LayerGraph, step: Node, result: Node) -> bool:
    """Marks a layer that must not share a step with the wide ones on its input, since it would then get FP8 too."""
    if not graph.options.fp8:
        return False
    reason = None if is_worth_stacking(parameters_of(step)["widths"][0]) else _why_not(step)
    if _reaches(result, lambda node: ops.op_of(node) in _CHOICES):
        reason = "it is a router"
    if reason is not None:
        graph.declined[module_of(step)], step.meta["without_fp8"] = DECLINED + reason, True
    return reason is not None


def takes_fp8(graph: LayerGraph, step: Node) -> bool:
    if step.meta.get("without_fp8"):
        return False
    reason = _why_not(step)
    if reason is None and graph.options.may_end_model and _reaches(step, lambda node: node.op == "output"):
        reason = "it may be the model's output layer"
    return _reported(graph, step, reason)


def experts_take_fp8(graph: LayerGraph, step: Node) -> bool:
    if step.target is not routed_experts:
        return _reported(graph, step, "its experts have a gate that the kernels lack")
    given: Any = step.kwargs
    weight = fake(given["down_weight"])
    sizes: Any = tuple(map(int, weight.shape))
    has_rows = is_at_least(fake(given["experts"]).numel(), sizes[0] * fp8_choice.fewest_rows(sizes))
    return _reported(graph, step, fp8_choice.why_not_experts(weight.device, given["dtype"], sizes, has_rows))


def _reported(graph: LayerGraph, step: Node, reason: str | None) -> bool:
    for path in step.meta.get("paths", [module_of(step)]):
        if reason is not None:
            graph.declined[path] = DECLINED + reason
        elif KIND not in graph.fused[path]:
            graph.fused[path].append(KIND)
    return reason is None
