"""Graph layouts, starting values, pruning and growth, and blocksparse's own orders."""

import pytest
import torch
import torch.nn.functional as F
from blocksparse_support import IRREGULAR, elements, matrix_of
from support import DEVICE, assert_same, randn

from torchweld import blocksparse, functional, nn, optim
from torchweld.compat import blocksparse as compat


@pytest.fixture
def as_a_user(monkeypatch, _fresh_state):
    monkeypatch.delenv("TORCHWELD_BACKEND")


@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (lambda seed: blocksparse.barabasi_albert_layout(16, 2, extra=3, seed=seed), 16 + 2 * (14 * 2 + 3)),
        (lambda seed: blocksparse.watts_strogatz_layout(16, 2, 0.3, seed=seed), 16 * 5),
        (lambda seed: blocksparse.watts_strogatz_2d_layout(4, 1, 0.3, seed=seed), 16 * 5),
        (lambda seed: blocksparse.balanced_random_layout(16, 4, seed=seed), 16 * 4),
    ],
)
def test_graph_layouts_follow_their_seed(make, blocks):
    layout = make(1)
    assert layout.sum() == blocks
    assert layout.diagonal().all()
    assert layout.equal(make(1))
    assert not layout.equal(make(2))


def test_balance_reach_and_picture():
    layout = blocksparse.balanced_random_layout(20, 3)
    assert {*layout.sum(0).tolist(), *layout.sum(1).tolist()} == {3}
    assert blocksparse.reach(*[blocksparse.watts_strogatz_layout(10, 1, 0.0)] * 3) == pytest.approx([0.3, 0.5, 0.7])
    assert blocksparse.picture(IRREGULAR) == "██· ████\n· · · · \n· · ██· "
    assert blocksparse.picture(IRREGULAR, width=2) == "░░▒▒\n· ▒▒"


def test_starting_values():
    weight = randn(4, 8, 8)
    matrix = matrix_of(blocksparse.orthogonal_(weight, IRREGULAR, 2.0), IRREGULAR)
    for rows in (matrix[:8], matrix[16:]):
        torch.testing.assert_close(rows @ rows.t(), 4 * torch.eye(8, device=DEVICE))
    expected = 3 * torch.eye(24, device=DEVICE).repeat(1, 2)[:, :32] * elements(IRREGULAR, 8)
    assert_same(matrix_of(blocksparse.identity_(weight, IRREGULAR, 3.0), IRREGULAR), expected)


def test_norms_decay_and_pruning():
    weight = torch.tensor([0.5, -0.125, 0.25, 1.0], device=DEVICE)[:, None, None].repeat(1, 8, 8)
    gate = torch.zeros(4, device=DEVICE)
    assert blocksparse.block_norms(weight).tolist() == [0.5, 0.125, 0.25, 1.0]
    assert blocksparse.prune_(weight, gate, sparsity=0.4).tolist() == [1, 0, 0, 1]
    assert blocksparse.prune_(weight, gate, threshold=2.0, norm="l2").tolist() == [1, 0, 1, 1]
    decayed = blocksparse.block_norms(blocksparse.group_lasso_(weight, 3.0, gate), "l2")
    assert decayed.tolist() == pytest.approx([1, 1, 0, 5])
    with pytest.raises(ValueError, match="exactly one"):
        blocksparse.prune_(weight, gate)


def test_growth_takes_the_absent_block_with_the_largest_gradient():
    input, grad = randn(6, 32), randn(6, 24)
    input[:, 8:16] *= 10
    grad[:, 16:] *= 10
    scores = blocksparse.growth_scores(input, grad, 8)
    torch.testing.assert_close(
        scores, torch.einsum("nri,ncj->nrcij", grad.view(6, 3, 8), input.view(6, 4, 8)).abs().amax((3, 4)).sum(0)
    )
    assert (blocksparse.grow(IRREGULAR, scores, 1) ^ IRREGULAR).nonzero().tolist() == [[2, 1]]


def stepper(layer, optimizer, average):
    def step():
        optimizer.zero_grad()
        loss = layer.to_dense().sin().sum()
        loss.backward()
        optimizer.step()
        average.update()
        return loss

    return step


@pytest.mark.parametrize("kind", [optim.AdamW, torch.optim.AdamW])
def test_closed_blocks_are_frozen(kind, backend):
    layer = nn.BlockSparseLinear(IRREGULAR, 8, False, DEVICE, gate="fixed")
    optimizer, average = kind(layer.parameters(), 0.1), optim.EMA(layer, 0.5)
    blocksparse.freeze_closed_blocks(layer, optimizer, average)
    step = stepper(layer, optimizer, average)
    step()
    layer.gate[1] = 0
    watched = [
        layer.weight,
        *average.averages,
        *(optimizer.state[layer.weight][key] for key in ("exp_avg", "exp_avg_sq")),
    ]
    before = [tensor.detach().clone() for tensor in watched]
    step()
    for tensor, old in zip(watched, before, strict=True):
        assert (tensor != old).any((1, 2)).tolist() == [True, False, True, True]


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor, torch.optim.AdamW])
def test_blocks_that_outlive_a_rebuild_train_on_as_before(kind, as_a_user):
    layers, steps = [], []
    for _ in range(2):
        torch.manual_seed(0)
        layer = nn.BlockSparseLinear(IRREGULAR, 8, False, DEVICE, gate="fixed")
        layer.gate[1] = 0
        trainers = kind(layer.parameters(), 0.01), optim.EMA(layer, 0.5)
        layers.append((layer, trainers[1]))
        steps.append(stepper(layer, *trainers))
    graphs = [step() for step in steps]  # As in a training loop, the last loss is still alive.
    before = layer.to_dense().detach()
    blocksparse.rebuild(layer, *trainers)
    assert layer.weight.shape == (3, 8, 8)
    blocksparse.rebuild(layer, *trainers, layout=layer.layout | ~IRREGULAR)
    assert_same(layer.to_dense(), before)
    graphs += [step() for step in steps]
    (old, old_average), kept = layers[0], layer.layout & IRREGULAR
    assert layer.weight[~IRREGULAR[layer.layout]].all()
    if kind is not optim.Adafactor:  # Its rate follows the whole tensor's magnitude.
        for ours, theirs in ((layer.weight, old.weight), (trainers[1].averages[0], old_average.averages[0])):
            torch.testing.assert_close(ours[kept[layer.layout]], theirs[kept[IRREGULAR]])


def test_morton_order(as_a_user):
    layout, weight, gate = torch.ones(3, 2), torch.randn(6, 8, 8), torch.rand(6)
    matrix, input = torch.zeros(3, 8, 2, 8), torch.randn(24, 5)
    for block, (row, column) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]):
        matrix[row, :, column] = weight[block] * gate[block]
    layer = compat.linear_from_blocksparse(layout.numpy(), weight.numpy(), gate.numpy())
    torch.testing.assert_close(layer(input), matrix.view(24, 16).t() @ input)
    assert_same(compat.linear_to_blocksparse(layer), (layout.bool(), weight, gate))


@pytest.mark.parametrize("deconv", [False, True])
def test_any_lists_of_channels_convert(deconv, as_a_user):
    channels, input = [([0, 9, 3], [1, 2]), ([3, 15], [2, 12, 5])], torch.randn(2, 16, 5)
    filters = [torch.randn(*map(len, block if deconv else block[::-1]), 3) for block in channels]
    theirs, ours = (
        (F.conv_transpose1d, functional.block_sparse_conv_transpose)
        if deconv
        else (F.conv1d, functional.block_sparse_conv)
    )
    expected = torch.zeros(2, 16, 7 if deconv else 3)
    for (inputs, outputs), block in zip(channels, filters, strict=True):
        expected[:, outputs] += theirs(input[:, inputs], block)
    flat = torch.cat([block.flatten() for block in filters])
    layout, weight, present = compat.conv_from_blocksparse(channels, (3,), flat, 8, deconv=deconv)
    torch.testing.assert_close(ours(input, weight, blocksparse.BlockLayout(layout)), expected)
    assert_same(present, weight != 0)
    lists, whole = compat.conv_to_blocksparse(layout, weight, deconv=deconv)
    assert_same(compat.conv_from_blocksparse(lists, (3,), whole, 8, deconv=deconv)[:2], (layout, weight))
