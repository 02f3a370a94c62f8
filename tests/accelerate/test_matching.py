"""Which blocks are converted: kinds of block, whatever their names, and never one that differs."""

import pytest
import torch
import torch.nn.functional as F
from accelerate_support import assert_twins_agree, randomized, twins
from support import randn
from torch import nn

import torchweld


def block(forward, **children):
    """A module of a class that no rule has seen."""
    module = type("Unseen", (nn.Module,), {"forward": forward})()
    children = {
        "a": nn.Linear(8, 12),
        "b": nn.Linear(8, 12),
        "c": nn.Linear(12, 8),
        "drop": nn.Dropout(0.5),
        **children,
    }
    for name, child in children.items():
        setattr(module, name, child)
    return randomized(module)


class StraightThrough(nn.Module):
    def forward(self, x):
        return x + (F.relu(x) - x).detach()


def keeps_its_hidden(self, x):
    self.seen.append(hidden := F.relu(self.a(x)))
    return self.c(hidden)


@pytest.mark.parametrize(
    ("forward", "children", "kind"),
    [
        (lambda self, x: self.c(self.b(x) * F.silu(self.a(x))), {}, "gated MLP"),
        (lambda self, x: self.c(self.drop(self.act(self.a(x)) * self.b(x))), {"act": nn.GELU("tanh")}, "gated MLP"),
        (lambda self, x: self.drop(self.c(F.gelu(self.a(x)))), {}, "MLP"),
        (lambda self, x: self.act(self.a(x)), {"act": nn.ReLU(inplace=True)}, "dense + activation"),
        (
            lambda self, x: self.norm(x + self.drop(self.c(F.relu(self.a(x))))),
            {"norm": nn.LayerNorm(8)},
            "dense + dropout + residual + norm, dense + activation",
        ),
        (lambda self, x: self.c(self.act(self.a(x))), {"act": nn.ReLU6()}, None),
        (lambda self, x: self.c(F.relu(self.a(x)) * 2), {}, None),
        (lambda self, x: self.c(F.relu(self.a(x))) if x.shape[0] > 2 else x, {}, None),
        (lambda self, x: self.c(F.relu(self.a(x)) if self.training else self.a(x)), {}, None),
        (lambda self, x: self.c(F.relu(hidden := self.a(x)) + hidden), {}, None),
        (keeps_its_hidden, {"seen": []}, None),
    ],
)
def test_blocks_are_matched_by_what_they_compute(forward, children, kind):
    models = twins(block(forward, **children))
    assert torchweld.acceleration_report(models[0]).fused.get("") == kind
    assert not getattr(models[0], "seen", None)
    assert_twins_agree(models, randn(3, 5, 8))


def test_a_sequential_mlp_can_be_sliced_and_extended():
    models = twins(randomized(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.SiLU(), nn.Linear(12, 4))))
    assert torchweld.acceleration_report(models[0]).fused == {"": "MLP", "0": "LayerNorm"}
    assert_twins_agree(models, randn(8))
    assert_twins_agree([model[:2] for model in models], randn(3, 8))
    assert_twins_agree([model.append(nn.Tanh()) for model in models], randn(3, 8))


def test_a_block_whose_gradient_differs_is_skipped():
    models = twins(block(lambda self, x: self.c(self.act(self.a(x))), act=StraightThrough()))
    assert "differ" in torchweld.acceleration_report(models[0]).skipped[""]
    assert_twins_agree(models, randn(3, 8))


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.ones(8)), 1e-5, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda x, w, eps: (1 + w) * x / (x.square().mean(-1, True) + eps).sqrt(), "RMSNorm"),
        (lambda x, w, eps: w * (x - x.mean(-1, True)) / (x.var(-1, False, True) + eps).sqrt(), "LayerNorm"),
        (lambda x, w, eps: w * x / (x.square().mean(-1, True).sqrt() + eps), None),
        (lambda x, w, eps: w * (x - x.mean(-1, True)) / (x.var(-1, True, True) + eps).sqrt(), None),
        (lambda x, w, eps: w * x / (x.square().mean(-1, True) + eps).sqrt().detach(), None),
    ],
)
def test_norms_are_matched_by_what_they_compute(formula, kind):
    models = twins(randomized(Norm(formula)))
    report = torchweld.acceleration_report(models[0])
    assert report.fused.get("") == kind
    assert ("" in report.skipped) == (kind is None)
    assert_twins_agree(models, randn(3, 8))


def test_dropout_follows_its_module():
    model = torchweld.accelerate(block(lambda self, x: self.drop(torch.sigmoid(self.a(x)))))
    input = randn(40, 8)
    assert model(input).all()
    model.drop.p = 0.5
    assert 0.4 < (model(input) == 0).float().mean() < 0.6
    assert model.eval()(input).all()


def test_the_report_reads_well():
    layers = nn.ModuleList(
        nn.Sequential(nn.RMSNorm(4), nn.MultiheadAttention(4, 2, add_zero_attn=True)) for _ in range(3)
    )
    assert str(torchweld.acceleration_report(torchweld.accelerate(nn.ModuleDict({"layers": layers})))).splitlines() == [
        "Fused: 3 modules",
        "     3 x layers.*.*: RMSNorm",
        "Skipped: 3 modules",
        "     3 x layers.*.*: add_bias_kv and add_zero_attn have no fused form",
    ]


def test_bad_requests_are_named():
    with pytest.raises(TypeError, match="model must be"):
        torchweld.accelerate("gpt2")
    with pytest.warns(UserWarning, match="did not fuse the loss"):
        torchweld.accelerate(nn.Linear(2, 2), fuse_loss=True)


class Configured(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self._activation = nn.Linear(8, 12), nn.Linear(12, 8), activation

    def forward(self, x):
        return self.down(self._activation(self.up(x)))


@pytest.mark.kernels
def test_like_blocks_keep_their_own_functions():
    model = randomized(nn.Sequential(Configured(F.gelu), Configured(F.relu), Configured(torch.tanh)))
    assert_twins_agree(twins(model), randn(3, 8, grad=True))
