"""Masked dense maths in float64, written apart from the library's own references."""

import torch
from support import DEVICE

# Uneven, with an empty row and an empty column.
IRREGULAR = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]], dtype=torch.bool)


def matrix_of(blocks, layout):
    """`[blocks, *taps, size, size]` as `[out, in, *taps]`."""
    grid = blocks.new_zeros(*layout.shape, *blocks.shape[1:]).index_put(layout.nonzero().to(DEVICE).unbind(1), blocks)
    return grid.movedim((-2, -1), (1, 3)).flatten(2, 3).flatten(0, 1)


def elements(layout, size):
    return layout.repeat_interleave(size, -1).repeat_interleave(size, -2).to(DEVICE)


def assert_agrees(ours, exact, *tensors, roundings=4):
    """In the result and all gradients, against `exact` on float64 copies: to some roundings of the largest value."""
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    torch.manual_seed(1)
    out = ours(*tensors)
    upstream = torch.randn_like(out)
    results = out, *torch.autograd.grad(out, tensors, upstream)
    torch.manual_seed(1)
    out = exact(*wide)
    for result, expected in zip(results, (out, *torch.autograd.grad(out, wide, upstream.double())), strict=True):
        assert result.dtype == tensors[0].dtype
        # The sums inside an fp32 product round too.
        rounding = max(torch.finfo(result.dtype).eps, 1e-6) * (expected.abs().max().item() if expected.numel() else 0)
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=roundings * rounding)
