"""The extension behind `apex.contrib.layer_norm`, at any width."""

from typing import Any

from torch import Tensor

from fused_layer_norm_cuda import backward_affine, forward_affine_mixed_dtypes


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    return forward_affine_mixed_dtypes(x, gamma.shape, gamma, beta, epsilon)


def ln_bwd(
    dz: Tensor, x_or_z: Tensor, mu: Tensor | None, rsigma: Tensor, gamma: Tensor, beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The three gradients, then the last two again as the partial sums of one row that they are."""
    if beta is None and memory_efficient:
        raise ValueError("backward from the output needs beta")
    beta = gamma if beta is None else beta  # Only its dtype is read.
    grads: Any = backward_affine(dz, mu, rsigma, x_or_z, gamma.shape, gamma, beta, 0.0, memory_efficient)
    return *grads, grads[1][None], grads[2][None]
