"""Segmented layer norm, top-k activations, simulated small floats, filters and the concrete gate."""

import pytest
import torch
import torch.nn.functional as F
from blocksparse_support import assert_agrees
from support import DEVICE, HALF, assert_same, randn

from torchweld import functional
from torchweld._core import random
from torchweld.functional import FloatFormat

pytestmark = pytest.mark.usefixtures("poison", "backend")
INF, NAN = torch.inf, torch.nan


def values(*numbers):
    return torch.tensor(numbers, dtype=torch.float32, device=DEVICE)


@pytest.mark.parametrize(
    ("rows", "features", "segments", "feature_dim", "activation"),
    [(19, 12, 3, -1, "relu"), (70, 1200, 2, -1, "relu"), (5, 600, 2, 0, "identity"), (19, 12, 3, 0, "relu")],
)
def test_segment_layer_norm(rows, features, segments, feature_dim, activation):
    def ours(input, weight, bias):
        options = {"segments": segments, "feature_dim": feature_dim, "activation": activation}
        out = functional.segment_layer_norm(input.movedim(-1, feature_dim), weight, bias, **options)
        return out.movedim(feature_dim, -1)

    def exact(input, weight, bias):
        out = F.group_norm(input, segments, weight, bias)
        return out.relu() if activation == "relu" else out

    input = randn(rows, features, grad=True) + 300
    assert_agrees(ours, exact, input, randn(features, grad=True), randn(features, grad=True))


def test_segments_too_wide_for_registers():
    tensors = randn(2, 66000, grad=True), randn(66000, grad=True), randn(66000, grad=True)
    assert_agrees(
        lambda *tensors: functional.segment_layer_norm(*tensors, segments=2),
        lambda input, *affine: F.group_norm(input, 2, *affine),
        *tensors,
    )


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_top_k_softmax(dtype):
    mask = torch.rand(4, 37, device=DEVICE) < values(0, 0.5, 0.95, 1)[:, None]

    def exact(input):
        order = input.masked_fill(mask, -INF).argsort(dim=1, descending=True, stable=True)
        kept = (order.argsort(1) < 5) & ~mask
        return (input * 0.7).masked_fill(~kept, -1e9).softmax(1) * kept

    input = randn(4, 37, dtype=dtype, grad=True) - values(0, 9, 0, 0)[:, None].to(dtype)
    assert_agrees(lambda input: functional.top_k_softmax(input, 5, mask, 0.7), exact, input)


def test_rectified_top_k_and_ties():
    input = values([3, 1, 5, 1, 1, -2], [-1, 2, -3, -4, 0.5, -1]).requires_grad_()
    out = functional.rectified_top_k(input, 3)
    assert out.tolist() == [[2, 0, 4, 0, 0, 0], [0, 2, 0, 0, 0.5, 0]]
    assert_same(torch.autograd.grad(out.sum(), input)[0], (out > 0).float())
    assert functional.rectified_top_k(input, 4, rebase=False)[0].tolist() == [3, 1, 5, 1, 0, 0]
    with pytest.raises(ValueError, match="k must be between 1 and"):
        functional.rectified_top_k(input, 7)


def test_sparse_relu():
    def exact(input):
        deviation, mean = torch.std_mean(input.detach(), -1, correction=0, keepdim=True)
        return (input - mean - 0.5 * deviation).relu()

    assert_agrees(lambda input: functional.sparse_relu(input, 0.5), exact, randn(2, 3, 21, grad=True))


def test_quantize_agrees_with_real_formats():
    input = randn(1500) * (randn(1500) * 3).exp2()
    assert_same(
        functional.quantize(input.clamp(-448, 448), FloatFormat(4, 3, 8)),
        input.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
    )
    input = randn(50) * values(1e-39, 1e37).repeat(25)
    assert_same(functional.quantize(input, FloatFormat(8, 7))[1::2], input.bfloat16().float()[1::2])


def test_quantize_at_its_limits():
    input = values(INF, -1e9, NAN, 1.0625, -1.0625, 2**-10, 2**-11, 2**-11.1, 2**-7.5).requires_grad_()
    out = functional.quantize(input, FloatFormat(), FloatFormat(5, 0))
    assert_same(out, values(240, -240, NAN, 1.125, -1.125, 2**-10, 2**-10, 0, 6 * 2**-10))
    assert torch.autograd.grad(out, input, torch.full_like(out, 700))[0].tolist() == [512] * 9
    assert functional.quantize(input, FloatFormat(denormals=False))[5:].tolist() == [0] * 4
    assert functional.quantize(values(3e9, 1), FloatFormat(2, 1, adapt="max", headroom=0)).tolist() == [1.5 * 2**31, 0]
    with pytest.raises(ValueError, match="cannot hold 12 fraction bits"):
        functional.quantize(input.half(), FloatFormat(4, 12))


def test_stochastic_rounding_is_unbiased():
    out = functional.quantize(values(1.03).expand(4000), FloatFormat(stochastic=True))
    assert out.unique().tolist() == [1, 1.125]
    assert out.mean().item() == pytest.approx(1.03, abs=0.003)


def test_overflow_statistics():
    input = torch.cat([values(INF, NAN, -1e30, 1e-9, 0), randn(1095)])
    size = input.double().abs().nan_to_num(0, 0)
    expected = [3 / 1100, 1 / 1100, size.mean().item(), size.std(correction=0).item(), 1e30]
    assert [figure.item() for figure in functional.overflow_statistics(input)] == pytest.approx(expected, rel=1e-5)


def test_the_deviation_survives_a_large_mean():
    input = 1000 + randn(1100) / 10
    deviation = functional.overflow_statistics(input).deviation.item()
    assert deviation == pytest.approx(input.double().std(correction=0).item(), rel=1e-3)


def test_filter_gradient():
    input, dirty = randn(5, grad=True), values(INF, NAN, -9, 1, -INF)
    out = functional.filter_gradient(input, 0.5, 2.0, zero_nans=True)
    assert_same([out, *torch.autograd.grad(out, input, dirty)], [input, values(2, 0, -2, 0.5, -2)])
    assert_same(functional.filter_gradient(dirty, zero_infs=True, forward=True), values(0, NAN, -9, 1, 0))


@pytest.mark.parametrize("training", [True, False])
def test_concrete_gate(training):
    def exact(log_alpha):
        if training:
            chance = (random.random_bits(random.draw_seed(DEVICE), 1, 1100)[0].double() + 0.5) / 65536
            log_alpha = (log_alpha + chance.log() - (1 - chance).log()) * 1.5
        return (log_alpha.sigmoid() * 1.2 - 0.1).clamp(0, 1)

    assert_agrees(lambda input: functional.concrete_gate(input, training=training), exact, randn(1100, grad=True) * 2)
