"""Layer norm and RMSNorm: torch's, or written by hand over any one dimension."""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.formulas import POINTWISE, REDUCTIONS, Formula, formulas_ending_at
from torchweld._accelerate.graph.layer_graph import LayerGraph
from torchweld._accelerate.graph.shapes import Order, fake, memory_order, only_axis, same_shape, static
from torchweld._accelerate.steps.norms import norm

KINDS = {True: "LayerNorm", False: "RMSNorm"}
_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps


def torch_norms(graph: LayerGraph) -> None:
    for node in graph.find("layer_norm", "rms_norm"):
        center = ops.op_of(node) == "layer_norm"
        optional: Any = {"bias": None, "eps": 1e-5, "cudnn_enable": True} if center else {"eps": _DEFAULT_RMS_EPS}
        call = ops.bind(node, "input", "normalized_shape", weight=None, **optional)
        if call is None or not ops.is_float(node) or not ops.is_float(call.input):
            continue
        eps = _DEFAULT_RMS_EPS if call.eps is None else call.eps
        if ops.is_number(eps) and eps >= 0 and isinstance(call.normalized_shape, tuple | list):
            options = {"dims": len(call.normalized_shape), "eps": float(eps), "center": center}
            options |= _as_gain(graph, call.weight, node)
            order = tuple(range(fake(node).dim()))
            _replace(graph, call.input, [node], order, options | {"bias": getattr(call, "bias", None)})


def _apply_gains_last(graph: LayerGraph) -> None:
    """`weight * x / deviation` becomes `x / deviation * weight`, in which the norm is a formula of `x` alone."""
    for node in graph.find("mul", "div"):
        if node.kwargs or not all(map(ops.is_float, (node, *node.args))) or not graph.feeds_only(node.args[0], node):
            continue
        scaled, divisor = cast(tuple[Node, Node], node.args)
        for values, gain in graph.operands(scaled, "mul", node) if ops.op_of(divisor) in ("sqrt", "rsqrt") else ():
            if ops.is_float(values) and ops.is_float(gain) and only_axis(fake(gain), fake(node)) is not None:
                if same_shape(values, node) and fake(values).dtype == fake(scaled).dtype == fake(node).dtype:
                    node.prepend(scaled)
                    scaled.op, scaled.target, scaled.args = node.op, node.target, (values, divisor)
                    node.op, node.target, node.args = "call_function", torch.mul, (scaled, gain)
                    break


def written_norms(graph: LayerGraph) -> None:
    _apply_gains_last(graph)
    for node in graph.find("mul", "div", backwards=True):
        for formula in formulas_ending_at(graph, node, POINTWISE | REDUCTIONS):
            if found := _as_norm(formula):
                axis, center, eps = found
                order = (*(dim for dim in memory_order(fake(node)) if dim != axis), axis)
                options = {"dims": 1, "eps": eps, "center": center, "keeps_layout": True}
                _replace(graph, formula.source, formula.nodes, order, options)
                break


def _as_norm(formula: Formula) -> tuple[int, bool, float] | None:
    """The dimension that it normalizes, whether it subtracts the mean, and its epsilon."""
    like, reductions = fake(formula.source), formula.uses(REDUCTIONS)
    if not reductions or any(fake(node).dim() != like.dim() for node in reductions):
        return None
    sizes = list(zip(map(static, like.shape), map(static, fake(reductions[0]).shape), strict=True))
    axes = [axis for axis, (size, reduced) in enumerate(sizes) if size is not None and size > 1 and reduced == 1]
    if len(axes) != 1:
        return None
    shape: Any = [size if axis == axes[0] else 2 for axis, (size, _) in enumerate(sizes)]
    sample = torch.randn(shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0)) + 0.5
    for eps in (constant for constant in formula.constants() if 0 < constant < 0.5):
        for center in (False, True):
            known = functools.partial(_normalize, axis=axes[0], center=center, eps=eps)
            # Values near the root of epsilon show where it enters.
            if all(formula.equals(known, sample * scale, 1e-9) for scale in (1.0, eps**0.5, 1e3)):
                return axes[0], center, eps
    return None


def _normalize(input: Tensor, axis: int, center: bool, eps: float) -> Tensor:
    input = input - input.mean(axis, keepdim=True) if center else input
    return input * (input.square().mean(axis, keepdim=True) + eps).rsqrt()


def _replace(graph: LayerGraph, input: Node, nodes: list[Node], order: Order, options: dict[str, Any]) -> None:
    """Also takes in the casts around the norm, and a gain and a bias that the model applies afterwards."""
    last = nodes[-1]
    input = _uncast(graph, input, last)
    while user := graph.only_user(last):
        if ops.is_cast(user):
            if fake(last).dtype not in (torch.float32, fake(input).dtype):
                break
        elif options["dims"] > 1 or not _take_affine(graph, last, user, order[-1], options):
            break
        last = user
    graph.note(KINDS[options["center"]], *nodes)
    step = graph.step(last, norm, input=graph.permuted(last, input, order), out_dtype=fake(last).dtype, **options)
    step.meta["module"] = nodes[-1].meta["module"]
    value = fake(last).permute(order)
    graph.replace_permuted(last, graph.result(step, 0, value), order)
    if not nodes[-1]._erased:
        graph.erase(nodes[-1])


def _take_affine(graph: LayerGraph, value: Node, user: Node, axis: int, options: dict[str, Any]) -> bool:
    name = {"mul": "weight", "add": "bias"}.get(ops.op_of(user))
    if name is None or options.get(name) or options.get("bias") or user.kwargs or not ops.is_float(user):
        return False
    vector: Any = user.args[user.args[0] is value]
    if not ops.is_float(vector) or only_axis(fake(vector), fake(value)) != axis or not same_shape(user, value):
        return False
    options |= _as_gain(graph, vector, user) if name == "weight" else {name: _uncast(graph, vector, user)}
    options[name] = graph.as_vector(user, options[name])
    return True


def _uncast(graph: LayerGraph, node: Any, user: Node) -> Any:
    """The kernels compute in fp32, so a cast to it need not be made first."""
    while ops.is_cast(node) and fake(node).dtype == torch.float32 and graph.are_together(node, user):
        node = node.args[0]
    return node


def _as_gain(graph: LayerGraph, gain: Any, user: Node) -> dict[str, Any]:
    for weight, one in graph.operands(gain, "add", user):
        # In 16 bits, the model rounds the sum coarsely, and its weights have been trained for that.
        if ops.is_number(one) and one == 1 and ops.is_float(weight) and fake(gain).dtype == torch.float32:
            return {"weight": _uncast(graph, weight, user), "unit_offset": True}
    return {"weight": _uncast(graph, gain, user)}
