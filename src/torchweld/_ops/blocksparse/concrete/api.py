"""The concrete gate: checks and function."""

from torch import Tensor

from torchweld._core.backend import use_kernels
from torchweld._core.checks import check_float
from torchweld._core.random import draw_seed
from torchweld._ops.blocksparse.concrete import reference
from torchweld._ops.blocksparse.concrete.autograd import ConcreteGate


def concrete_gate(
    log_alpha: Tensor, temperature: float = 2 / 3, low: float = -0.1, high: float = 1.1, *, training: bool = True
) -> Tensor:
    """The hard concrete gate: `sigmoid((log_alpha + logistic noise) / temperature)`, stretched, and clamped to 0 and 1.

    Args:
        log_alpha: The gates' learned logits, of any shape.
        temperature: The lower it is, the more gates are exactly 0 or 1.
        low: What a sigmoid of 0 is stretched to.
        high: What a sigmoid of 1 is stretched to.
        training: If False, there is no noise, and the temperature is 1.
    """
    check_float("log_alpha", log_alpha)
    if not (temperature > 0 and low < high):
        raise ValueError(f"temperature must be positive and low below high, got {temperature}, {low} and {high}")
    seed, sharpness = (draw_seed(log_alpha.device), 1 / temperature) if training else (None, 1.0)
    run = ConcreteGate.apply if use_kernels(log_alpha) else reference.concrete_gate
    return run(log_alpha, seed, sharpness, low * 1.0, (high - low) * 1.0)
