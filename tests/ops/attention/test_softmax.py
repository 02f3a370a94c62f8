"""What is particular to masked softmax."""

import pytest
import torch
from support import DEVICE, HALF, randn

from torchweld import functional, nn


def assert_equals_torch(input, mask):
    input, upstream = input.requires_grad_(), torch.randn_like(input)
    scores = (input * 0.5).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else input * 0.5 + mask
    outputs = nn.MaskedSoftmax(0.5)(input, mask), scores.softmax(-1)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, input, upstream)] for out in outputs))


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [
        ((9,), (9,)),
        ((4, 9), ()),
        ((3, 4, 9), (3, 1, 9)),
        ((2, 3, 4, 9), (4, 1)),
        ((2, 3, 2, 4, 9), (2, 1, 2, 1, 9)),
        ((5, 1), (1,)),
    ],
)
def test_masks_broadcast_at_any_rank(shape, mask_shape, backend, poison):
    assert_equals_torch(randn(*shape), randn(*mask_shape))


@pytest.mark.parametrize("width", [12, 16385])
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_every_key_masked_gives_zeros_and_finite_gradients(width, additive, backend, poison):
    input, mask = randn(3, width, dtype=HALF, grad=True), torch.zeros(3, width, dtype=torch.bool, device=DEVICE)
    mask[1], mask[2, :-1] = True, True
    out = functional.masked_softmax(input, torch.where(mask, -torch.inf, 0.0) if additive else mask)
    out.backward(torch.randn_like(out))
    assert not out[1].any()
    assert out[2, -1] == 1
    assert not input.grad[1:].any()
    assert input.grad.isfinite().all()


def test_a_mask_of_the_lowest_float_behaves_as_in_torch(backend):
    mask = torch.zeros(3, 8, device=DEVICE)
    mask[0], mask[1, 3:] = torch.finfo().min, torch.finfo().min
    assert_equals_torch(randn(3, 8), mask)


def test_causal_with_more_queries_than_keys_ignores_the_future(backend):
    input = randn(20, 11)
    future = torch.ones_like(input, dtype=torch.bool).triu(1)
    out = functional.masked_softmax(input.masked_fill(future, torch.nan), is_causal=True)
    torch.testing.assert_close(out, input.masked_fill(future, -torch.inf).softmax(-1))


def test_eval_has_no_dropout(backend):
    module, input = nn.MaskedSoftmax(dropout=0.5), randn(8, 16)
    assert not module(input).all()
    torch.testing.assert_close(module.eval()(input), input.softmax(-1))


def test_an_integer_mask_is_refused():
    with pytest.raises(TypeError, match="mask must be boolean"):
        functional.masked_softmax(randn(2, 3), randn(2, 3).long())
