"""The search for channel orders, and applying them across a model."""

import copy
import itertools

import pytest
import torch
from support import DEVICE, assert_same, randn
from torch import nn

from torchweld import sparsity


def kept(weight, orders):
    fours = weight.abs().double()[:, torch.as_tensor(orders, device=DEVICE)].unflatten(-1, (-1, 4))
    return fours.topk(2).values.sum((0, -1, -2))


def uneven(rows, channels):
    return (torch.randn(rows, channels) * torch.randn(channels).exp()).to(DEVICE)


@pytest.mark.parametrize("channels", [8, 12])
def test_one_group_reaches_the_best_of_all_orders(channels, backend, poison):
    weight, orders = uneven(37, channels), []
    for first in itertools.combinations(range(channels), 4):
        rest = sorted(set(range(channels)) - set(first))
        orders += [[*first, *second, *(set(rest) - set(second))] for second in itertools.combinations(rest, 4)]
    order = sparsity.search_permutation(weight, group_size=12)
    torch.testing.assert_close(kept(weight, order), kept(weight, orders).max())


@pytest.mark.parametrize("strategy", ["exhaustive", "swap"])
def test_no_exchange_of_two_channels_improves_the_result(strategy, backend):
    weight = uneven(20, 24)
    order = sparsity.search_permutation(weight, strategy).tolist()
    swaps = [[{a: b, b: a}.get(channel, channel) for channel in order] for a, b in itertools.combinations(order, 2)]
    assert sorted(order) == list(range(24))
    assert kept(weight, list(range(24))) < kept(weight, order) >= kept(weight, swaps).max() * (1 - 1e-6)


@pytest.fixture
def reference(monkeypatch):
    if DEVICE.type == "cpu":  # The interpreter would take minutes.
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")


def test_escapes_find_more_and_repeat(reference):
    weight = uneven(16, 64)
    plain, first, second = (sparsity.search_permutation(weight, "swap", escapes=count) for count in (0, 60, 60))
    assert kept(weight, first) > kept(weight, plain)
    assert_same(first, second)


def test_a_search_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="the search's limit"):
        sparsity.search_permutation(randn(1, 4096), group_size=12)


def permute_and_compare(model, input):
    """In float64, and with no two channels alike."""
    for value in model.to(DEVICE).double().state_dict().values():
        if value.is_floating_point() and value.dim() == 1:
            value.uniform_(0.5, 1.5)
    original = copy.deepcopy(model)
    report = sparsity.permute_channels(model, (input,))
    assert [module.training for module in model.modules()] == [module.training for module in original.modules()]
    for training in (False, True):
        torch.testing.assert_close(model.train(training)(input), original.train(training)(input))
    assert report.kept_after > report.kept_before
    return report


def test_a_resnet_keeps_its_function(reference):
    resnet = pytest.importorskip("timm.models.resnet")
    options = {"block_args": {"attn_layer": "se"}, "channels": (16, 16, 32, 32), "num_classes": 8}
    report = permute_and_compare(
        resnet.ResNet(resnet.BasicBlock, (1, 1, 1, 1), **options), randn(2, 3, 40, 40).double()
    )
    assert report.pinned == ()
    assert "fc.weight" in report.permuted
    assert str(report).startswith(f"Permuted {len(report.permuted)} of {len(report.permuted)} weights")


class Obstacles(nn.Module):
    """Each `free` layer's input can be reordered, and no `pinned` layer's can."""

    def __init__(self):
        super().__init__()
        self.first, self.free, self.pinned = (
            nn.ModuleList(nn.Linear(16, 16) for _ in range(count)) for count in (9, 3, 6)
        )
        self.depthwise, self.grouped = nn.Conv1d(16, 16, 3, groups=16), nn.Conv1d(16, 16, 1, groups=4)
        self.norm, self.gain, self.constant = nn.LayerNorm(16), nn.Parameter(torch.ones(16)), randn(16).double()

    def forward(self, input):
        x = [layer(input) for layer in self.first]
        free = [self.norm(x[0]).relu() * self.gain, self.depthwise(x[1].transpose(1, 2)).permute(0, 2, 1), x[2].mean(1)]
        pinned = [
            self.grouped(x[3].transpose(1, 2)).transpose(1, 2),
            x[4].unflatten(-1, (4, 4)).softmax(-1).flatten(2),
            x[5] * self.constant,
            x[6].cumsum(-1) if self.training else x[6],
            x[7] + input,
            x[8],
        ]
        return x[8], *(layer(value) for layer, value in zip([*self.free, *self.pinned], free + pinned, strict=True))


def test_an_order_that_the_model_depends_on_stays(reference):
    model = Obstacles()
    model.norm.eval()
    report = permute_and_compare(model, randn(2, 16, 16).double())
    assert report.permuted == ("free.0.weight", "free.1.weight", "free.2.weight")


def test_a_parameter_that_the_example_does_not_reach_is_named(reference):
    model = nn.Linear(16, 16, device=DEVICE)
    model.spare = nn.Linear(16, 16, bias=False, device=DEVICE)
    with pytest.warns(UserWarning, match=r"does not reach spare\.weight"):
        assert sparsity.permute_channels(model, (randn(2, 16),)).permuted == ()
