"""SwiGLU and GeGLU for tracers, TorchScript and exporters."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.portable import halves


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    first, second = halves(gate) if up is None else (gate, up)
    return F.silu(first) * second


def geglu(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    first, second = halves(gate) if up is None else (gate, up)
    return F.gelu(first, approximate=approximate) * second
