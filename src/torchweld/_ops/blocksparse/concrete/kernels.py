"""The concrete gate's kernel, which serves both directions."""

import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.launch import Kernel, dense
from torchweld._ops.blocksparse.small_float.kernels import read, runs, uniform, write


@Kernel.named(lambda grad_out: "concrete_gate_forward_kernel" if grad_out is None else "concrete_gate_backward_kernel")
def concrete_gate_kernel(
    out: tl.tensor,
    log_alpha: tl.tensor,
    grad_out: tl.tensor,
    seed: tl.tensor,
    sharpness: tl.float32,
    low: tl.float32,
    span: tl.float32,
    count: tl.int64,
) -> None:
    """The hard concrete gate, or with `grad_out` its gradient. Backward draws the same noise again from the seed."""
    x = read(log_alpha, count)
    if seed is not None:
        u = uniform(seed)
        x += tl.log(u / (1 - u))
    value, slope = activate(x * sharpness, "sigmoid", True)
    gate = value * span + low
    if grad_out is None:
        write(out, tl.where(gate < 0, 0.0, tl.where(gate > 1, 1.0, gate)), count)
    else:
        write(out, tl.where((gate < 0) | (gate > 1), 0.0, read(grad_out, count) * slope * (span * sharpness)), count)


def concrete_gate(out: Tensor, log_alpha: Tensor, grad_out: Tensor | None, seed: Tensor | None, *shape: float) -> None:
    concrete_gate_kernel(runs(out), out, dense(log_alpha), dense(grad_out), seed, *shape, out.numel())
