"""SwiGLU and GeGLU: checks, functions and modules."""

import torch
from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_choice, check_float, check_operand
from torchweld._core.library import distinct
from torchweld._core.portable import recorded_as
from torchweld._core.random import draw_seed
from torchweld._ops.dense.gated import portable, reference
from torchweld._ops.dense.gated.autograd import Gated


def gated(gate: Tensor, up: Tensor | None, activation: str, p: float = 0.0) -> Tensor:
    """`dropout(activation(gate) * up)`."""
    check_float("gate", gate)
    if gate.dim() == 0 or (up is None and gate.shape[-1] % 2):
        raise ValueError(
            f"gate must have a last dimension, and without `up` an even one, got shape {tuple(gate.shape)}"
        )
    check_operand("up", up, gate.shape, gate)
    if up is not None and up.dtype != gate.dtype:
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = gate.to(dtype), up.to(dtype)
    seed = draw_seed(gate.device) if p > 0 else None
    gate, up = distinct(gate, up)
    return (Gated.apply if use_kernels(gate) else reference.gated)(gate, up, seed, activation, p)


@recorded_as(portable.swiglu)
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, in one pass each way.

    Args:
        gate: `[..., width]`; or without `up`, the gate and then `up` along a last dimension of `2 * width`.
        up: Of the gate's shape.
    """
    return gated(gate, up, "silu")


@recorded_as(portable.geglu)
def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`, with the arguments of `swiglu`.

    Args:
        approximate: "none" or "tanh", as for torch's GELU.
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    return gated(gate, up, "gelu" if approximate == "none" else "gelu_tanh")


class SwiGLU(torch.nn.Module):
    """`swiglu` as a module."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(gate, up)


class GeGLU(torch.nn.Module):
    """`geglu` as a module, with that function's `approximate`."""

    def __init__(self, *, approximate: str = "none") -> None:
        check_choice("approximate", approximate, ("none", "tanh"))
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return geglu(gate, up, approximate=self.approximate)
