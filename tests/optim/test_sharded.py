"""Optimizers under FSDP2, with uneven and empty shards, against the same model on one rank."""

import conftest
import pytest
import torch
import torch.distributed as dist
from optimizer_support import OPTIMIZERS
from support import DEVICE
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from torchweld import nn, optim

RANKS = 2


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 7), nn.LayerNorm(7), torch.nn.Linear(7, 1)).to(DEVICE)


def whole(tensor):
    """Gathers by all-reduce, which gloo has for tensors on any device."""
    if not isinstance(tensor, DTensor) or not tensor.placements[0].is_shard():
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor
    axis, full = tensor.placements[0].dim, torch.zeros(tensor.shape, device=DEVICE)
    first = min(dist.get_rank() * -(-tensor.shape[axis] // RANKS), tensor.shape[axis])
    full.narrow(axis, first, tensor.to_local().shape[axis]).copy_(tensor.to_local().detach())
    dist.all_reduce(full)
    return full


def train(network, optimizer, steps):
    ema = optim.EMA(network, 0.5)
    for seed in steps:
        optimizer.zero_grad()
        network(torch.randn(5, 6, generator=torch.Generator().manual_seed(seed)).to(DEVICE)).square().mean().backward()
        norms = [optim.clip_grad_norm_(network.parameters(), 0.6, order) for order in (torch.inf, 2)]
        optimizer.step()
        ema.update()
    return [whole(tensor) for tensor in (*norms, *network.parameters(), *ema.averages)]


def check_on_rank(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    conftest.pytest_configure()
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    for name, make in OPTIMIZERS.items():
        plain, sharded = model(), model()
        # The first weight is split by columns, the others by rows: 7 unevenly, and 1 with an empty shard.
        fully_shard(sharded, mesh=mesh, shard_placement_fn=lambda param: Shard(int(param.shape == (7, 6))))
        twins = [(network, make(network.parameters(), max_grad_norm=0.5)) for network in (sharded, plain)]
        actual, expected = (train(*twin, range(2)) for twin in twins)
        torch.testing.assert_close(actual, expected, msg=lambda text, name=name: f"{name}: {text}")
        optimizer = twins[0][1]
        for param in sharded.parameters():
            moments = [value for value in optimizer.state[param].values() if value.shape == param.shape]
            assert all(moment.placements == param.placements for moment in moments if param.shape != (1, 7))
        if name != "LARC":
            saved = get_optimizer_state_dict(sharded, optimizer, options=StateDictOptions())
            twins[0] = sharded, make(sharded.parameters(), max_grad_norm=0.5)
            set_optimizer_state_dict(*twins[0], saved)
        torch.testing.assert_close(*(train(*twin, [2]) for twin in twins))
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_fsdp2_equals_one_rank(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cold cache shared by the ranks"))
    torch.multiprocessing.spawn(check_on_rank, (tmp_path / "rendezvous",), RANKS)
