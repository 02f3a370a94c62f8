"""What is particular to dropout and the activations."""

import pytest
import torch
from support import DEVICE, HALF, assert_same, capture, randn, saved_tensors

from torchweld import functional, nn
from torchweld._core.activations import ACTIVATIONS
from torchweld._core.random import random_bits


@pytest.mark.parametrize("p", [0.1, 0.5, 0.93])
def test_dropout_drops_its_share_with_no_pattern(p, backend):
    out = functional.dropout(torch.ones(256, 256, device=DEVICE), p)
    kept = (out != 0).float()
    assert out.max().item() == pytest.approx(1 / (1 - p))
    deviation = (p * (1 - p)) ** 0.5
    assert kept.mean().item() == pytest.approx(1 - p, abs=4 * deviation / 256)
    centered = (kept.flatten() - (1 - p)) / deviation
    assert max((centered * centered.roll(lag)).mean().abs() for lag in (1, 2, 4, 8, 256, 1024)) < 4 / 256


def test_random_bits_are_philox():
    # Random123's known answer for Philox4x32-7 with a zero key and counter.
    halves = random_bits(torch.tensor(0), 1, 8)[0]
    assert (halves[::2] | halves[1::2] << 16).tolist() == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


def test_each_call_has_a_new_mask_and_reseeding_repeats_them(backend):
    def two_masks():
        torch.manual_seed(5)
        return [functional.dropout(torch.ones(300, device=DEVICE)) for _ in range(2)]

    first, second = two_masks()
    assert not torch.equal(first, second)
    assert_same(two_masks(), [first, second])


@pytest.mark.gpu
def test_each_replay_has_a_new_mask():
    ones = torch.ones(300, device=DEVICE)
    graph, out = capture(lambda: functional.dropout(ones))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_masks_do_not_repeat_past_two_to_the_32_elements():
    ones = torch.ones(2**32 + 4099, dtype=HALF, device=DEVICE, requires_grad=True)
    out = functional.dropout(ones)
    assert 0.4 < (out[2**32 :] != out[:4099]).float().mean() < 0.6
    assert_same(torch.autograd.grad(out, ones, ones.detach())[0][-5000:], out[-5000:])


@pytest.mark.kernels
def test_dropout_stores_no_mask():
    with saved_tensors() as saved:
        functional.dropout(randn(50, 50, grad=True))
    assert [tensor.numel() for tensor in saved] == [1]


def test_dropout_at_its_limits_in_eval_and_in_place(backend):
    input = randn(7, 9)
    assert functional.dropout(input, 0.0) is input
    assert nn.Dropout(0.5).eval()(input) is input
    assert not functional.dropout(input, 1.0).any()
    assert functional.dropout(randn(), 1.0).shape == ()
    assert nn.Dropout(0.5, inplace=True)(input) is input
    assert (input == 0).any()


def test_channels_last_is_kept(backend):
    input = randn(2, 8, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    out = functional.dropout(input)
    out.sum().backward()
    assert out.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(out, input * input.grad)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_activations_far_from_zero_and_at_nan(activation, dtype):
    input = torch.tensor([-6e4, -200, -20, 0, 20, 200, 6e4, torch.nan], dtype=dtype, device=DEVICE, requires_grad=True)
    wide = input.detach().double().requires_grad_()
    ours, exact = functional.bias_activation(input, None, activation), ACTIVATIONS[activation](wide * 1)
    torch.autograd.backward([ours.sum(), exact.sum()])
    # For these two, torch's own slope at NaN differs between its CPU and CUDA kernels.
    slopes = slice(-1 if activation in ("relu6", "hardswish") else None)
    torch.testing.assert_close(ours, exact.to(dtype), equal_nan=True)
    torch.testing.assert_close(input.grad[slopes], wide.grad[slopes].to(dtype), equal_nan=True)


def test_bias_activation_module(backend):
    module, input = nn.BiasActivation(5, "silu", DEVICE), randn(3, 2, 5)
    module(input).sum().backward()
    torch.nn.functional.silu(input.requires_grad_()).sum().backward()
    torch.testing.assert_close(module.bias.grad, input.grad.sum((0, 1)))


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="activation must be one of"):
        functional.bias_activation(randn(3), None, "swish")
    with pytest.raises(ValueError, match="p must be between"):
        functional.dropout(randn(3), -0.1)


@pytest.mark.kernels
def test_one_tensor_given_twice_compiles():
    def twice(x):
        return functional.add_layer_norm(x, x, 8) + functional.swiglu(x, x) + functional.dropout_add(x, x, 0.0)

    x = randn(3, 8, grad=True)
    outs = [function(x) for function in (twice, torch.compile(twice, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.square().sum(), x)] for out in outs))


@pytest.mark.kernels
def test_the_slope_of_the_sigmoid_is_no_less_accurate_than_torchs():
    """A deep network multiplies one slope for each layer, so any excess adds up."""
    input = randn(64, 1024, grad=True)

    def slope(sigmoid, input):
        return torch.autograd.grad(sigmoid(input).sum(), input)[0]

    exact = slope(torch.sigmoid, input.double())
    ours = slope(lambda input: functional.bias_activation(input, None, "sigmoid"), input)
    assert (ours - exact).norm() <= (slope(torch.sigmoid, input) - exact).norm()
