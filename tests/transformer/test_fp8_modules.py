"""The `fp8` keyword of `nn.TransformerLayer` and `nn.MLP`."""

import copy
import pickle
import warnings

import pytest
import torch
from fp8_support import narrow_fp8  # noqa: F401
from support import DEVICE, HALF, assert_same, randn, with_gradients

from torchweld import nn
from torchweld._core import cards
from torchweld._ops.dense.fp8 import api


def errors(module, *inputs, autocast=False, **options):
    """Of the output and each gradient, relative to the same module's without FP8, under the same dropout masks."""
    outcomes = []
    for fp8 in (True, False):
        module.fp8 = fp8
        torch.manual_seed(0)
        with torch.autocast(DEVICE.type, HALF, enabled=autocast):
            out = module(*inputs, **options)
        outcomes.append(with_gradients(out, inputs[0], *module.parameters()))
    assert [(x.dtype, x.shape) for x in outcomes[0]] == [(x.dtype, x.shape) for x in outcomes[1]]
    return [((ours - plain).norm() / plain.norm()).item() for ours, plain in zip(*outcomes, strict=True)]


def assert_fp8_errors(found):
    """e5m2 alone is off by 5%, and a gradient passes several products. A missing term would be off by far more."""
    assert found[0] > 1e-3
    assert max(found) < 0.2


@pytest.mark.usefixtures("narrow_fp8")
@pytest.mark.parametrize(("norm_first", "autocast"), [(True, True), (False, False)])
def test_layer(backend, norm_first, autocast):
    layer = nn.TransformerLayer(32, 2, 48, 0.2, "gelu", norm_first=norm_first, device=DEVICE, attention_dropout=0.0)
    assert_fp8_errors(errors(layer, randn(7, 3, 32, grad=True), autocast=autocast, is_causal=True))


@pytest.mark.usefixtures("narrow_fp8")
def test_layer_on_a_packed_batch(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    layer, boundaries = (
        nn.TransformerLayer(32, 2, 48, 0.0, "silu", device=DEVICE),
        torch.tensor([0, 9, 20], device=DEVICE),
    )
    assert_fp8_errors(errors(layer, randn(20, 32, grad=True), cu_seqlens=boundaries.int()))


@pytest.mark.usefixtures("narrow_fp8")
@pytest.mark.parametrize("activation", ["silu", "identity"])
def test_mlp_with_a_layer_that_cannot(monkeypatch, activation):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    api.warn_once.cache_clear()
    mlp = nn.MLP([32, 48, 32, 16, 5], activation=activation, device=DEVICE, activate_last=True)
    with pytest.warns(RuntimeWarning, match="from 16 to 5 features without FP8, because its widths are not multiples"):
        assert_fp8_errors(errors(mlp, randn(40, 32, grad=True)))


@pytest.mark.usefixtures("narrow_fp8")
@pytest.mark.full
def test_under_compile(backend):
    layer = nn.TransformerLayer(32, 2, 48, 0.0, "gelu", norm_first=True, device=DEVICE, fp8=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    x = randn(5, 3, 32, grad=True)
    torch.testing.assert_close(*(with_gradients(run(x), x, *layer.parameters()) for run in (compiled, layer)))


@pytest.mark.parametrize(
    ("capability", "width", "message"), [(90, 32, "too narrow to gain"), (80, 1024, "sm_89 or newer. This is a")]
)
def test_it_says_once_where_it_cannot(monkeypatch, capability, width, message):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    api.warn_once.cache_clear()
    layer, x = nn.TransformerLayer(width, 2, 48, 0.0, device=DEVICE, fp8=True), randn(2, 1, width)
    with (
        cards.standing_in(cards.KNOWN_CARDS[capability]),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        outs = layer(x), layer(x)
    assert [message in str(warning.message) for warning in said] == [True]
    layer.fp8 = False
    assert_same(outs[1], layer(x))


@pytest.mark.usefixtures("narrow_fp8")
def test_saving_and_export_know_nothing_of_it(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    mlp, x = nn.MLP([32, 48, 32], device=DEVICE, fp8=True), randn(3, 32)
    older = copy.deepcopy(mlp)
    del older.fp8
    assert mlp.state_dict().keys() == older.state_dict().keys()
    torch.testing.assert_close(torch.export.export(mlp, (x,)).module()(x), pickle.loads(pickle.dumps(older))(x))
