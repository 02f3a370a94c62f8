"""A residual's gradient joins the branch's inside the branch's first step, and not in a pass of autograd's.

That step gets a further result, a view of its input, which the residual sum then takes in the input's place.
"""

from typing import Any

from torch.fx import Node

from torchweld._accelerate.graph import ops
from torchweld._accelerate.graph.layer_graph import LayerGraph, is_step
from torchweld._accelerate.graph.shapes import fake, inverse
from torchweld._accelerate.patterns.projections import as_projections
from torchweld._accelerate.steps.elementwise import add_residual
from torchweld._accelerate.steps.images import batch_norm, depthwise
from torchweld._accelerate.steps.linear import linear, project
from torchweld._accelerate.steps.lora import adapted_layers
from torchweld._accelerate.steps.norms import norm


def _later_use(graph: LayerGraph, step: Node, input: Node, uses: dict[Any, tuple[str, ...]]) -> tuple[Node, str] | None:
    """The next step that takes the input, if it takes it only under one of these names."""
    for user in sorted(input.users):
        if user > step and is_step(user, *uses) and graph.are_together(step, user):
            names = [name for name, value in user.kwargs.items() if value is input]
            if len(names) == 1 and names[0] in uses[user.target]:
                return user, names[0]
    return None


def residual_gradients(graph: LayerGraph) -> None:
    for step in graph.steps(norm):
        input: Any = step.kwargs["input"]
        found = _later_use(graph, step, input, {norm: ("residual", "input"), add_residual: ("residual",)})
        if found and "residual" not in step.kwargs:
            graph.update(step, return_sum=True)
            graph.update(found[0], **{found[1]: graph.result(step, 1, fake(input))})
    for step in graph.steps(depthwise):
        _through_depthwise(graph, step)
    for step in graph.steps(linear, project, adapted_layers):
        if not step.kwargs.get("activation"):
            _through_product(graph, step)


def _through_depthwise(graph: LayerGraph, step: Node) -> None:
    input: Any = step.kwargs["input"]
    for pixels in sorted(input.users):
        if ops.permutation_of(pixels) and pixels > step and graph.are_together(step, pixels) and len(pixels.users) == 1:
            if _later_use(graph, step, pixels, {add_residual: ("residual",), norm: ("residual",)}):
                graph.update(step, passthrough=True)
                pixels.replace_input_with(input, graph.result(step, 1, fake(input)))
                return


def _through_product(graph: LayerGraph, step: Node) -> None:
    """The product adds to the gradient in place, so only a step that makes a new one may take the view."""
    input: Any = step.kwargs["input"]
    order = ops.permutation_of(input)
    if order is None:
        found = _later_use(graph, step, input, {norm: ("residual",)})
    else:
        found = _later_use(graph, step, input.all_input_nodes[0], {batch_norm: ("residual",)})
    if found is None or (order is not None and found[0].kwargs.get("activation") != "relu"):
        return
    user = found[0]
    if step.target is linear:
        step = as_projections(graph, [step])
    graph.update(step, passthrough=True)
    view = graph.result(step, -1, fake(input))
    if order is None:
        graph.update(user, residual=view, owns_residual_gradient=True)
    else:
        graph.update(user, residual=graph.view(user, "permute", view, inverse(order)))
