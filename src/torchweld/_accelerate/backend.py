"""`torch.compile(backend="torchweld")`: our patterns, and then Inductor for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchweld._accelerate.options import Options
from torchweld._accelerate.program import are_plain, rewrite
from torchweld._core.backend import use_kernels
from torchweld._core.versions import as_compiling


def compile_graph(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    floats = [input for input in inputs if isinstance(input, Tensor) and input.is_floating_point() and input.dim()]
    if floats and are_plain(inputs) and all(map(use_kernels, floats)):
        rewrite(module, Options())
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    with as_compiling():
        return inductor(module, list(inputs))
