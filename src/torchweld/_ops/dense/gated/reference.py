"""Gated activations in plain torch."""

from torch import Tensor

from torchweld._core.activations import ACTIVATIONS
from torchweld._core.precision import upcast
from torchweld._core.random import drop


def halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    half = gate.shape[-1] // 2
    return (gate[..., :half], gate[..., half:]) if up is None else (gate, up)


def gated(gate: Tensor, up: Tensor | None, seed: Tensor | None, activation: str, p: float) -> Tensor:
    gate, up = halves(gate, up)
    out = ACTIVATIONS[activation](upcast(gate)) * up
    return (out if seed is None else drop(out, seed, p, gate.shape[-1])).to(gate.dtype)
