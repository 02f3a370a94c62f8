"""Max pooling, which only `accelerate` reaches."""

import pytest
import torch
from support import OperatorCalls, assert_same, channels_last, randn, with_gradients
from torch import nn

import torchweld

pytestmark = pytest.mark.kernels


def results(pool, input):
    input = input.detach().requires_grad_()
    return with_gradients(pool(input), input)


@pytest.mark.parametrize("window", [(2,), (3, 1, 1), ((2, 5), (3, 2), (0, 2)), (1, 2)])
def test_any_window_follows_torch_through_ties(window, poison):
    input = channels_last(randn(2, 3, 5, 8).round())
    with OperatorCalls() as seen:
        ours = results(torchweld.accelerate(nn.MaxPool2d(*window)), input)
    assert len(seen.calls) == 2
    torch.testing.assert_close(ours, results(nn.MaxPool2d(*window), input))


def test_nan_wins_and_padding_never_does():
    input = channels_last(randn(1, 2, 4, 4))
    input[0, 0], input[0, 1, 1, 1] = -torch.inf, torch.nan
    ours = results(torchweld.accelerate(nn.MaxPool2d(3, 2, 1)), input)
    assert_same(ours[0], nn.MaxPool2d(3, 2, 1)(input))
    torch.testing.assert_close(ours[1], results(nn.MaxPool2d(3, 2, 1), input.contiguous())[1])


@pytest.mark.parametrize(
    ("options", "layout"),
    [({}, torch.clone), ({"ceil_mode": True}, channels_last), ({"dilation": 2}, channels_last)],
)
def test_other_forms_stay_with_torch(options, layout):
    input, pool = layout(randn(2, 3, 7, 7)), torchweld.accelerate(nn.MaxPool2d(2))
    vars(pool).update(options)
    with OperatorCalls() as seen:
        assert_same(pool(input), nn.MaxPool2d(2, **options)(input))
    assert not seen.calls
