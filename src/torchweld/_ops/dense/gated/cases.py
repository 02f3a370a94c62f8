"""Cases of the gated activations."""

import torch.nn.functional as F
from torch import Tensor

from torchweld._core.case import Case, Drop
from torchweld._ops.dense.gated import api

_SHAPES = [(9, 256), (5, 333)]


def _plain_geglu(drop: Drop, gate: Tensor) -> Tensor:
    first, second = gate.chunk(2, -1)
    return F.gelu(first, approximate="tanh") * second


CASES = [
    Case(
        "swiglu",
        lambda make, *shape: {"gate": make(*shape, std=2.0), "up": make(*shape)},
        api.swiglu,
        lambda drop, gate, up: F.silu(gate) * up,
        _SHAPES,
    ),
    Case(
        "geglu-packed",
        lambda make, rows, width: {"gate": make(rows, 2 * width)},
        lambda gate: api.geglu(gate, approximate="tanh"),
        _plain_geglu,
        _SHAPES,
    ),
]
