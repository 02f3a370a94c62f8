"""The activations as device functions."""

import triton
import triton.language as tl

from torchweld._core.kernels import LOG2_E, tanh


@triton.jit
def _sigmoid(x: tl.tensor, PRECISE: tl.constexpr) -> tuple:
    """The sigmoid and its derivative, with no `1 - sigmoid` to cancel."""
    decay = tl.exp2(tl.abs(x) * -LOG2_E)
    base = 1.0 + decay
    upper = 1.0 / base if PRECISE else tl.rsqrt(base * base)
    lower = decay * upper
    # `lower` is at most a half, so this damps its rounding error, where `lower * upper` would double it.
    return tl.where(x < 0, lower, upper), lower - lower * lower


@triton.constexpr_function
def _negative_slope(leaky_relu: str) -> float:
    return float(leaky_relu.partition(":")[2] or 0.01)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr, PRECISE: tl.constexpr) -> tuple:
    """The activation and its derivative (`slope`). The compiler drops whichever the caller does not use."""
    if ACTIVATION == "gelu":
        gaussian = tl.exp2(x * x * (-0.5 * LOG2_E))
        if PRECISE:
            cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        else:
            # `erf` would make 16-bit data compute-bound. Abramowitz and Stegun's 26.2.17 is within 7.5e-8.
            base = 1.0 + 0.2316419 * tl.abs(x)
            t = tl.rsqrt(base * base)  # A quarter of a division's instructions.
            series = 0.127414796 + t * (-0.142248368 + t * (0.710706871 + t * (-0.726576014 + t * 0.530702714)))
            tail = gaussian * t * series
            cdf = tl.where(x < 0, tail, 1.0 - tail)
        value, slope = x * cdf, cdf + x * gaussian * 0.3989422804014327
    elif ACTIVATION == "gelu_tanh":
        square = x * x
        gate, gate_slope = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * square), PRECISE)
        value, slope = x * gate, gate + x * gate_slope * (1.5957691216057308 + 0.21406444881780076 * square)
    elif ACTIVATION == "silu":
        gate, gate_slope = _sigmoid(x, PRECISE)
        value, slope = x * gate, gate + x * gate_slope
    elif ACTIVATION == "sigmoid":
        value, slope = _sigmoid(x, PRECISE)
    elif ACTIVATION == "tanh":
        value, slope = tanh(x), 4.0 * _sigmoid(2.0 * x, PRECISE)[1]
    elif ACTIVATION == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "squared_relu":
        positive = tl.where(x <= 0, 0.0, x)
        value, slope = positive * positive, 2.0 * positive
    elif ACTIVATION == "quick_gelu":
        gate, gate_slope = _sigmoid(1.702 * x, PRECISE)
        value, slope = x * gate, gate + 1.702 * x * gate_slope
    elif ACTIVATION == "relu6":
        value, slope = tl.where(x <= 0, 0.0, tl.where(x >= 6, 6.0, x)), tl.where((x <= 0) | (x >= 6), 0.0, 1.0)
    elif ACTIVATION == "hardswish":
        value = x * tl.where(x <= -3, 0.0, tl.where(x >= 3, 1.0, (x + 3.0) * (1 / 6)))
        slope = tl.where(x <= -3, 0.0, tl.where(x >= 3, 1.0, x * (1 / 3) + 0.5))
    elif ACTIVATION != "identity":
        slope = tl.where(x > 0, 1.0, _negative_slope(ACTIVATION))
        value = x * slope
    else:
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope
