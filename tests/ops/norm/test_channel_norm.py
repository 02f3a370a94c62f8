"""What is particular to batch norm, group norm and the per-channel affine map."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, assert_same, channels_last, randn, with_gradients

from torchweld import functional, nn


@pytest.mark.parametrize(
    ("name", "shape", "layout", "options"),
    [
        ("BatchNorm1d", (9, 5), torch.clone, {"momentum": None}),
        ("BatchNorm1d", (3, 5, 70), torch.clone, {"affine": False}),
        ("BatchNorm2d", (3, 5, 4, 4), channels_last, {"momentum": 0.3}),
        ("BatchNorm3d", (2, 5, 2, 3, 4), channels_last, {"track_running_stats": False}),
    ],
)
def test_training_then_evaluating_follows_torch(name, shape, layout, options, backend, poison):
    ours, theirs = (getattr(library, name)(5, device=DEVICE, **options) for library in (nn, torch.nn))
    for training in (True, True, False):
        input = layout(3 * randn(*shape) + 2).requires_grad_()
        results = [with_gradients(norm.train(training)(input), input, *norm.parameters()) for norm in (ours, theirs)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        assert results[0][0].stride() == input.stride()


@pytest.mark.parametrize("activation", ["relu", "identity"])
def test_a_frozen_norm_with_a_residual_of_another_layout(activation, backend, poison):
    input, residual = channels_last(randn(2, 6, 3, 5)).requires_grad_(), randn(2, 6, 3, 5, grad=True)
    frozen = randn(6), randn(6).exp(), randn(6), randn(6)
    expected = F.batch_norm(input, *frozen) + residual
    outs = functional.batch_norm(input, *frozen, residual=residual, activation=activation), expected
    outs = outs[0], outs[1].relu() if activation == "relu" else outs[1]
    torch.testing.assert_close(*(with_gradients(out, input, residual) for out in outs))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_statistics_survive_a_large_mean_and_an_outlier_at_the_start(layout, backend):
    input = randn(4, 3, 900) + 3000
    input[0, :, 0] = 2950
    running = torch.zeros(3, 2, device=DEVICE).unbind(1)  # With gaps, so that they are copied back.
    functional.batch_norm(layout(input), *running, training=True, momentum=1.0)
    variance, mean = torch.var_mean(input.double(), (0, 2))
    torch.testing.assert_close(running, (mean.float(), variance.float()), rtol=5e-5, atol=0)


@pytest.mark.kernels
def test_running_statistics_move_under_torch_compile():
    eager = nn.BatchNorm2d(4, device=DEVICE, activation="relu")
    traced = copy.deepcopy(eager)
    input = randn(3, 4, 2, 5, grad=True)
    compiled = torch.compile(traced, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(with_gradients(norm(input), input) for norm in (compiled, eager)))
    assert_same(traced.state_dict(), eager.state_dict())
    assert eager.running_mean.any()


def test_16_bit_input_with_fp32_parameters(backend):
    norm, input = nn.BatchNorm1d(6, device=DEVICE), randn(5, 6, 7, dtype=HALF)
    out = norm(input)
    torch.testing.assert_close(out, F.batch_norm(input.float(), None, None, training=True).to(HALF))
    out.sum().backward()
    assert norm.weight.grad.dtype == norm.running_var.dtype == torch.float32


@pytest.mark.parametrize(
    ("shape", "groups"), [((3, 12), 2), ((2, 12, 5), 12), ((2, 640, 3, 2), 1), ((1, 6, 2, 3, 90), 3)]
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_any_group_count(shape, groups, layout, backend, poison):
    ours, theirs = (library.GroupNorm(groups, shape[1], device=DEVICE) for library in (nn, torch.nn))
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    input = layout(randn(*shape)).requires_grad_()
    results = [with_gradients(norm(input), input, *norm.parameters()) for norm in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_group_norm_of_a_large_batch_with_many_channels():
    input = channels_last(randn(512, 640, 8, 8))
    torch.testing.assert_close(functional.group_norm(input, 32), F.group_norm(input, 32))


def test_channel_affine(backend, poison):
    input, weight, bias = randn(3, 7, 5, grad=True), randn(7, grad=True), randn(7, grad=True)
    outs = (
        functional.channel_affine(input, weight, bias, activation="relu"),
        (input * weight[:, None] + bias[:, None]).relu(),
    )
    torch.testing.assert_close(*(with_gradients(out, input, weight, bias) for out in outs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda norm: norm(randn(1, 4, 1, 1)), "more than 1 value per channel"),
        (lambda norm: norm(randn(2, 4, 3)), "4D input"),
        (lambda norm: norm(randn(2, 5, 3, 3)), r"running_mean must have shape \(5,\)"),
        (
            lambda norm: norm(randn(2, 4, 3, 3), residual=randn(2, 4, 3, 3, dtype=HALF)),
            "residual must be torch.float32",
        ),
        (lambda _: functional.batch_norm(randn(2, 4), None, None), "must both be given"),
        (lambda _: functional.group_norm(randn(2, 4, 3), 3), "must divide the 4 channels"),
        (lambda _: functional.group_norm(randn(4), 1), r"\[batch, channels, ...\]"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    norm = nn.BatchNorm2d(4, device=DEVICE)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        call(norm)
    assert_same(norm.state_dict(), before)
