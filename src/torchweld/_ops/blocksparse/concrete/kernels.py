"""The concrete gate's kernel, which serves both directions."""

import triton.language as tl
from torch import Tensor

from torchweld._core.activation_kernels import activate
from torchweld._core.launch import Kernel, dense
from torchweld._ops.blocksparse.small_float.kernels import read, runs, uniform, write


@Kernel
def _open(
    out: tl.tensor,
    log_alpha: tl.tensor,
    grad_out: tl.tensor,
    seed: tl.tensor,
    sharpness: tl.float32,
    low: tl.float32,
    span: tl.float32,
    count: tl.int64,
) -> None:
    x = read(log_alpha, count)
    if seed is not None:
        chance = uniform(seed)
        x += tl.log(chance / (1 - chance))
    value, slope = activate(x * sharpness, "sigmoid", True)
    gate = value * span + low
    if grad_out is None:
        write(out, tl.where(gate < 0, 0.0, tl.where(gate > 1, 1.0, gate)), count)
    else:
        write(out, tl.where((gate < 0) | (gate > 1), 0.0, read(grad_out, count) * slope * (span * sharpness)), count)


def concrete_gate(out: Tensor, log_alpha: Tensor, grad_out: Tensor | None, seed: Tensor | None, *shape: float) -> None:
    _open(runs(out), out, dense(log_alpha), dense(grad_out), seed, *shape, out.numel())
