"""The yardstick for FP8's accuracy: torchao's default recipe, with one exact scale for each tensor."""

import pytest
import torch

from torchweld._ops.dense.fp8 import api


@pytest.fixture
def narrow_fp8(monkeypatch):
    """Layers of any width take FP8."""
    monkeypatch.setattr(api, "BREAK_EVEN", 0)


def _rounded(tensor, dtype):
    factor = torch.finfo(dtype).max / tensor.abs().max().float().clamp(min=1e-12)
    return (tensor.float() * factor).to(dtype).float() / factor


class _Tensorwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight):
        ctx.operands = _rounded(input, torch.float8_e4m3fn), _rounded(weight, torch.float8_e4m3fn)
        return (ctx.operands[0] @ ctx.operands[1].t()).to(input.dtype)

    @staticmethod
    def backward(ctx, grad_out):
        grad, (input, weight) = _rounded(grad_out, torch.float8_e5m2), ctx.operands
        return grad @ weight, grad.flatten(0, -2).t() @ input.flatten(0, -2)


def tensorwise_linear(input, weight, bias=None):
    out = _Tensorwise.apply(input, weight)
    return out if bias is None else out + bias


def assert_as_accurate(ours, tensorwise, exact, chance=1.15):
    """The two round different values, so in a small tensor either may be ahead by `chance`."""
    for index, (actual, yardstick, wanted) in enumerate(zip(ours, tensorwise, exact, strict=True)):
        error, allowed = ((one.double() - wanted).norm().item() for one in (actual, yardstick))
        assert error <= chance * allowed + 4e-3 * wanted.norm().item(), f"result {index}: {error / allowed:.2f} times"
