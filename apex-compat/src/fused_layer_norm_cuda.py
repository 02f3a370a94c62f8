"""The extension behind `apex.normalization`. `invvar` is the inverse of the standard deviation."""

from torch import Tensor

from apex.normalization import _passes
from apex.normalization._passes import Gradients, Shape, apart, together

_Outputs = tuple[Tensor, Tensor, Tensor]


def forward_affine(input: Tensor, shape: Shape, gamma: Tensor | None, beta: Tensor | None, eps: float) -> _Outputs:
    return apart(*_passes.forward(input, shape, gamma, beta, eps, True, False))


def forward_affine_mixed_dtypes(input: Tensor, shape: Shape, gamma: Tensor, beta: Tensor, eps: float) -> _Outputs:
    return apart(*_passes.forward(input, shape, gamma, beta, eps, True, True))


def forward(input: Tensor, shape: Shape, eps: float) -> _Outputs:
    return forward_affine(input, shape, None, None, eps)


def backward_affine(
    dout: Tensor, mean: Tensor | None, invvar: Tensor, input_or_output: Tensor, shape: Shape, gamma: Tensor | None,
    beta: Tensor | None, eps: float, memory_efficient: bool = False,
) -> Gradients:  # fmt: skip
    if mean is None and not memory_efficient:
        raise ValueError("backward needs the mean, unless it is given the output and memory_efficient")
    return _passes.backward(dout, together(mean, invvar), input_or_output, shape, gamma, beta, True, memory_efficient)


def backward(
    dout: Tensor, mean: Tensor | None, invvar: Tensor, input_or_output: Tensor, shape: Shape, eps: float,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    return backward_affine(dout, mean, invvar, input_or_output, shape, None, None, eps, memory_efficient)[0]


def rms_forward_affine(input: Tensor, shape: Shape, gamma: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    return apart(*_passes.forward(input, shape, gamma, None, eps, False, False))[::2]


def rms_forward_affine_mixed_dtypes(input: Tensor, shape: Shape, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return apart(*_passes.forward(input, shape, gamma, None, eps, False, True))[::2]


def rms_forward(input: Tensor, shape: Shape, eps: float) -> tuple[Tensor, Tensor]:
    return rms_forward_affine(input, shape, None, eps)


def rms_backward_affine(
    dout: Tensor, invvar: Tensor, input_or_output: Tensor, shape: Shape, gamma: Tensor | None, eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    statistics = together(None, invvar)
    return _passes.backward(dout, statistics, input_or_output, shape, gamma, None, False, memory_efficient)[:2]


def rms_backward(
    dout: Tensor, invvar: Tensor, input_or_output: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return rms_backward_affine(dout, invvar, input_or_output, shape, None, eps, memory_efficient)[0]
