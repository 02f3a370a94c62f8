"""Our ops and optimizers under DDP and FSDP2, with uneven and empty shards, against the same model on one rank."""

import pytest
import torch
from optimizer_support import OPTIMIZERS
from rank_support import kernels_in_full_run, mesh_of, on_ranks, place, uneven, whole
from support import DEVICE, assert_same, randn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from torchweld import functional, nn, optim, sparsity
from torchweld._core.backend import forcing_reference


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 7), nn.LayerNorm(7), torch.nn.Linear(7, 1)).to(DEVICE)


def train(network, optimizer, steps):
    ema = optim.EMA(network, 0.5)
    for seed in steps:
        optimizer.zero_grad()
        network(torch.randn(5, 6, generator=torch.Generator().manual_seed(seed)).to(DEVICE)).square().mean().backward()
        norms = [optim.clip_grad_norm_(network.parameters(), 0.6, order) for order in (torch.inf, 2)]
        optimizer.step()
        ema.update()
    return [whole(tensor) for tensor in (*norms, *network.parameters(), *ema.averages)]


by_reference = forcing_reference()(train)


@kernels_in_full_run
@on_ranks(2)
def test_every_optimizer_steps_fsdp2_shards(group):
    for name, make in OPTIMIZERS.items():
        plain, sharded = model(), model()
        # The first weight is split by columns, the others by rows: 7 unevenly, and 1 with an empty shard.
        fully_shard(sharded, mesh=mesh_of(group), shard_placement_fn=lambda param: Shard(int(param.shape == (7, 6))))
        twins = [(network, make(network.parameters(), max_grad_norm=0.5)) for network in (sharded, plain)]
        assert_close(train(*twins[0], range(2)), by_reference(*twins[1], range(2)), msg=f"{name}: {{}}".format)
        optimizer = twins[0][1]
        for param in sharded.parameters():
            moments = [value for value in optimizer.state[param].values() if value.shape == param.shape]
            assert all(moment.placements == param.placements for moment in moments if param.shape != (1, 7))
        if name != "LARC":
            saved = get_optimizer_state_dict(sharded, optimizer, options=StateDictOptions())
            twins[0] = sharded, make(sharded.parameters(), max_grad_norm=0.5)
            set_optimizer_state_dict(*twins[0], saved)
        assert_close(train(*twins[0], [2]), by_reference(*twins[1], [2]))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.layer = nn.Embedding(5, 8), nn.TransformerLayer(8, 2, 16, 0.0, batch_first=True)
        self.conv, self.norm = nn.Conv1d(3, 4, 1, activation="relu"), nn.GroupNorm(2, 4, activation="silu")
        self.mlp, self.head = nn.MLP([32, 6, 3]), torch.nn.Linear(3, 5, bias=False)
        self.to(DEVICE)

    def forward(self, ids):
        hidden = self.mlp(self.norm(self.conv(self.layer(self.embedding(ids)))).flatten(1))
        return functional.linear_cross_entropy(hidden, self.head.weight, ids[:, 0], reduction="sum")


@kernels_in_full_run
@on_ranks(3, *(pytest.param(size, marks=pytest.mark.gpu) for size in (1, 2, 4)))
def test_ops_under_ddp_and_fsdp2(group):
    ids = torch.randint(5, (5, 3), device=DEVICE)

    def step(network, rows, factor):
        optimizer = optim.LAMB(network.parameters(), lr=0.01, eps=0.01, max_grad_norm=0.5)
        (network(ids[rows]) * factor).backward()
        optimizer.step()
        return [whole(tensor) for param in network.parameters() for tensor in (param, param.grad)]

    expected, own = step(Mixed(), slice(None), 1), (uneven(group, 5)[1], place(group)[1])
    assert_close(step(torch.nn.parallel.DistributedDataParallel(Mixed(), process_group=group), *own), expected)
    assert_close(step(fully_shard(Mixed(), mesh=mesh_of(group)), *own), expected)


@on_ranks(3)
def test_an_overflow_in_one_fsdp2_shard_skips_on_all_ranks(group):
    network, scaler = fully_shard(model(), mesh=mesh_of(group)), optim.GradScaler(DEVICE.type, 64.0)
    optimizer = optim.Adam(network.parameters())
    scaler.scale(network(randn(2, 6)).sum()).backward()
    if place(group)[0] == 1:
        network[0].bias.grad.to_local().fill_(torch.inf)
    scaler.step(optimizer), scaler.update()
    assert scaler.get_scale() == 32
    assert_same(list(map(whole, network.parameters())), list(model().parameters()))


@on_ranks(1 if DEVICE.type == "cuda" else 3)  # Gloo crashes in torch's `full_tensor` on a GPU.
def test_pruning_fsdp2_shards(group):
    weights = []
    for wrap in (lambda layer: fully_shard(layer, mesh=mesh_of(group)), lambda layer: layer):
        torch.manual_seed(0)
        layer = wrap(torch.nn.Linear(16, 8, device=DEVICE))
        optimizer, pruner = optim.SGD(layer.parameters(), lr=0.1), sparsity.Pruner(layer)
        pruner.prune(), pruner.attach(optimizer)
        layer(randn(3, 16)).square().sum().backward()
        optimizer.step()
        weights.append(whole(layer.weight))
    assert_close(*weights)
    assert (weights[0] == 0).sum() == 64
