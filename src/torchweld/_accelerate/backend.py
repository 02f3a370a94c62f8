"""`torch.compile(backend="torchweld")`: our patterns, and then Inductor for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch.fx.node import map_arg

from torchweld._accelerate.graph.shapes import fake
from torchweld._accelerate.options import Options
from torchweld._accelerate.program import are_plain, rewrite
from torchweld._core.backend import use_kernels
from torchweld._core.versions import as_compiling

_MOST_COMPILES = 3  # Of one function. After that, a number may be what keeps changing.


def _fix_settings(graph: torch.fx.Graph) -> None:
    """With `dynamic=True`, even a module's epsilon or scale is a symbol, and patterns need it as a number."""
    compiles = CompileContext.current_compile_id()
    if compiles is None or (compiles.frame_compile_id or 0) >= _MOST_COMPILES:
        return
    for node in graph.find_nodes(op="call_method", target="item"):
        argument = node.all_input_nodes[0].meta.get("grapharg")
        if isinstance(fake(node), torch.SymFloat) and argument is not None and "._modules[" in argument.source.name:
            value = float(fake(node))  # This guards on it.
            for user in list(node.users):
                user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda used: value if used is node else used)  # noqa: B023
            graph.erase_node(node)


def compile_graph(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    floats = [input for input in inputs if isinstance(input, Tensor) and input.is_floating_point() and input.dim()]
    if floats and are_plain(inputs) and all(map(use_kernels, floats)):
        _fix_settings(module.graph)
        rewrite(module, Options())
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    with as_compiling():
        return inductor(module, list(inputs))
