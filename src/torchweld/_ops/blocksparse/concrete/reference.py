"""The concrete gate in plain torch."""

from torch import Tensor

from torchweld._core.precision import upcast
from torchweld._ops.blocksparse.small_float.reference import uniform


def concrete_gate(log_alpha: Tensor, seed: Tensor | None, sharpness: float, low: float, span: float) -> Tensor:
    x = upcast(log_alpha)
    if seed is not None:
        x = x + uniform(seed, x).logit()
    return ((x * sharpness).sigmoid() * span + low).clamp(0, 1).to(log_alpha.dtype)
