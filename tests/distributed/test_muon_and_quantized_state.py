"""Muon and 8-bit moments on sharded parameters."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import Traffic, kernels_in_full_run, mesh_of, on_ranks, place, summed, whole
from support import DEVICE, assert_same, randn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import Parameter

from torchweld import optim
from torchweld._engine import staging
from torchweld.distributed import ShardedAdamW


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def step_beside_one_process(mesh, layouts):
    """Asserts that the weights are equal. Returns the collectives, and how many matrices this rank orthogonalized."""
    plain = [Parameter(randn(*shape)) for shape, _ in layouts]
    ours = [Parameter(spread(param, mesh, layout)) for param, (_, layout) in zip(plain, layouts, strict=True)]
    for own, param in zip(ours, plain, strict=True):
        param.grad = torch.randn_like(param)
        own.grad = spread(param.grad, mesh, own.placements)
    optim.Muon(plain, lr=0.1).step()
    traffic = Traffic(mesh.get_group(mesh.ndim - 1))
    with mock.patch.object(staging, "orthogonalize_", wraps=staging.orthogonalize_) as spy, traffic:
        optim.Muon(ours, lr=0.1).step()
    for own, param in zip(ours, plain, strict=True):
        # cuBLAS may sum in another order for another size of batch.
        tolerance = {"rtol": 0, "atol": 1e-3 if DEVICE.type == "cuda" else 0}
        torch.testing.assert_close(own.to_local(), spread(param, mesh, own.placements).to_local(), **tolerance)
    return traffic.names, sum(len(call.args[0]) for call in spy.call_args_list)


@kernels_in_full_run
@on_ranks()
def test_each_matrix_is_orthogonalized_on_one_rank(group):
    layouts = [(shape, [Shard(0)]) for shape in [(7, 12), (7, 12), (13, 5), (1, 6), (5, 2, 2, 2), (4, 5, 6)]]
    names, count = step_beside_one_process(mesh_of(group), layouts)
    assert summed(torch.tensor(count, device=DEVICE), group) == 5 + 4
    assert place(group)[1] == 1 or (count <= 5 and set(names) == {"all_to_all"})
    step_beside_one_process(mesh_of(group), [((6, 7), [Shard(1)]), ((2, 7, 4), [Shard(1)]), ((3, 4), [Replicate()])])


@pytest.mark.skipif(DEVICE.type == "cuda", reason="gloo lacks DTensor's collectives for GPU tensors")
@kernels_in_full_run
@on_ranks(4)
def test_muon_on_a_mesh_of_two_dimensions(group):
    mesh = init_device_mesh(DEVICE.type, (2, 2))
    layouts = [((8, 6), [_StridedShard(0, split_factor=2), Shard(0)]), ((5, 3), [Shard(0), Shard(1)])]
    layouts += [((5, 7), [Shard(0), Shard(1)]), ((3, 4, 5), [Shard(0), Shard(2)])]
    assert summed(torch.tensor(step_beside_one_process(mesh, layouts)[1]), group) == 3 + 3
    step_beside_one_process(mesh, [((7, 6), [Replicate(), Shard(0)]), ((5, 3, 4), [Shard(0), Shard(0)])])


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(9, 37), torch.nn.Tanh(), torch.nn.Linear(37, 1)).to(DEVICE)


def with_fsdp2(group, **options):
    network = fully_shard(model(), mesh=mesh_of(group))
    return network, optim.Muon(optim.muon_param_groups(network), lr=0.01, **options)


def with_sharded_adamw(group, **options):
    network = model()
    return network, ShardedAdamW(network.parameters(), mesh=mesh_of(group), lr=0.01, **options)


def train(network, optimizer):
    network(torch.linspace(-3, 3, 45, device=DEVICE).sin().view(5, 9)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def moments(optimizer):
    entries = optimizer.state_dict()["state"]
    return [whole(value.float().clone()) for key in sorted(entries) for _, value in sorted(entries[key].items())]


def loaded(make, group, folder, **options):
    network, optimizer = make(group, **options)
    dcp.load(saved := get_optimizer_state_dict(network, optimizer), checkpoint_id=folder, process_group=group)
    set_optimizer_state_dict(network, optimizer, saved)
    return network, optimizer


@pytest.mark.parametrize("make", [with_fsdp2, with_sharded_adamw])
@kernels_in_full_run
@on_ranks(4)
def test_8_bit_moments_resume_exactly_and_reshard(group, make, tmp_path):
    network, optimizer = make(group, state_dtype=torch.int8)
    train(network, optimizer)
    dcp.save(get_optimizer_state_dict(network, optimizer), checkpoint_id=tmp_path)
    saved = moments(optimizer)
    twin, resumed = loaded(make, group, tmp_path, state_dtype=torch.int8)
    twin.load_state_dict(network.state_dict())
    train(network, optimizer), train(twin, resumed)
    assert_same(
        *([moments(each), list(map(whole, net.parameters()))] for net, each in [(twin, resumed), (network, optimizer)])
    )
    fewer = dist.new_group([0, 1, 2])
    for dtype, error in [(torch.int8, 0.02), (None, 0.0)] if dist.get_rank() < 3 else ():
        network, optimizer = loaded(make, fewer, tmp_path, state_dtype=dtype)
        for actual, expected in zip(moments(optimizer), saved, strict=True):
            assert (actual - expected).norm() <= error * expected.norm()
        train(network, optimizer)
        assert optimizer.state[network[0].bias]["exp_avg"].dtype == (dtype or torch.float32)
