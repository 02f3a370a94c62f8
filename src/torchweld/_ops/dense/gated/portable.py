"""SwiGLU and GeGLU for tracers, TorchScript and exporters."""

import torch.nn.functional as F
from torch import Tensor


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    halves = gate.chunk(2, -1)
    return halves[0], halves[1]


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    first, second = _halves(gate, up)
    return F.silu(first) * second


def geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    first, second = _halves(gate, up)
    return F.gelu(first, approximate=approximate) * second
