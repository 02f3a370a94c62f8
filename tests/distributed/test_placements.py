"""Optimizers, clipping and norms on DTensors of every placement, and their state on its way between ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from optimizer_support import OPTIMIZERS
from rank_support import Traffic, mesh_of, on_ranks, place
from support import DEVICE, assert_same, full, randn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import Parameter
from torch.testing import assert_close

from torchweld import functional, optim
from torchweld._core.backend import forcing_reference
from torchweld.distributed import ShardedAdamW

on_the_cpu = pytest.mark.skipif(DEVICE.type == "cuda", reason="gloo lacks DTensor's collectives for GPU tensors")
LAYOUTS = [
    ((8, 6), [_StridedShard(0, split_factor=2), Shard(0)]),
    ((4, 8), [_StridedShard(1, split_factor=2), Shard(1)]),
    ((5, 3), [Shard(0), Shard(1)]),
    ((3, 2), [Shard(0), Shard(0)]),
    ((1, 3, 5), [Shard(0), Shard(2)]),
    ((3, 4), [Replicate(), Replicate()]),
    ((4,), [_StridedShard(0, split_factor=2), Shard(0)]),
]


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def assert_shards_close(shards, wholes):
    expected = [spread(whole, own.device_mesh, own.placements) for own, whole in zip(shards, wholes, strict=True)]
    assert_close(*([tensor.to_local() for tensor in tensors] for tensors in (shards, expected)))


def check_optimizer(name, mesh, layouts=LAYOUTS):
    plain = [Parameter(randn(*shape)) for shape, _ in layouts]
    ours = [Parameter(spread(param, mesh, layout)) for param, (_, layout) in zip(plain, layouts, strict=True)]
    optimizer, oracle = (OPTIMIZERS[name](params, max_grad_norm=0.5) for params in (ours, plain))
    for step in range(2):
        for own, param in zip(ours, plain, strict=True):
            param.grad = torch.randn_like(param)
            own.grad = spread(param.grad, mesh, own.placements)
        optimizer.step()
        with forcing_reference():
            oracle.step()
        if step == 0:
            optimizer.load_state_dict(oracle.state_dict())
    assert_shards_close(ours, plain)


@pytest.mark.parametrize("count", [1, full(len(LAYOUTS))])
@on_ranks(4)
def test_adafactor_on_a_mesh_of_two_dimensions(group, count):
    check_optimizer("Adafactor", init_device_mesh(DEVICE.type, (2, 2)), LAYOUTS[:count])


@on_ranks(4, both_backends=False)
def test_every_optimizer_on_a_mesh_of_two_dimensions(group):
    mesh = init_device_mesh(DEVICE.type, (2, 2))
    for name in OPTIMIZERS:
        check_optimizer(name, mesh)


def mlp(hidden=8):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, hidden), torch.nn.Tanh(), torch.nn.Linear(hidden, 3)).to(DEVICE)


@on_the_cpu
@on_ranks(4, both_backends=False)
def test_fsdp2_over_tensor_parallelism(group):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    results = []
    for model in (fully_shard(parallelize_module(mlp(12), mesh["tensor"], plan), mesh=mesh["data"]), mlp(12)):
        optimizer, ema = optim.Adafactor(model.parameters()), optim.EMA(model, 0.5)
        for _ in range(2):
            model(torch.arange(18.0).view(3, 6).sin()).square().sum().backward()
            norm = optim.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step(), optimizer.zero_grad(), ema.update()
        state = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))["state"]
        tensors = [getattr(tensor, "full_tensor", tensor.detach)() for tensor in (*model.parameters(), *ema.averages)]
        results.append([norm, state, tensors])
    assert_close(*results)


@on_the_cpu
@on_ranks(4, both_backends=False)
def test_partial_gradients_and_inputs_are_summed(group):
    mesh, plain = init_device_mesh(DEVICE.type, (2, 2)), Parameter(randn(4, 6))
    ours, plain.grad = Parameter(spread(plain, mesh, [Shard(0), Replicate()])), randn(4, 6)
    halves = spread(plain.grad / 2, mesh, ours.placements).to_local()
    ours.grad = partial = DTensor.from_local(halves, mesh, [Shard(0), Partial()])
    for param in (ours, plain):
        optim.Adafactor([param], max_grad_norm=0.5).step()
    assert_shards_close([ours], [plain])
    inputs = [partial, spread(plain.grad, mesh, [_StridedShard(0, split_factor=2), Shard(0)])]
    assert_shards_close([functional.rms_norm(input, 6) for input in inputs], [functional.rms_norm(plain.grad, 6)] * 2)


@on_ranks(2)
def test_a_layout_that_differs_between_ranks_changes_no_collective(group):
    mesh, plain = mesh_of(group), [Parameter(randn(3, 4)) for _ in range(2)]
    ours = [Parameter(spread(param, mesh, [Shard(0)])) for param in plain]
    for own, param in zip(ours, plain, strict=True):
        param.grad = randn(3, 4)
        own.grad = spread(param.grad, mesh, [Shard(0)])
    by_columns = ours[0].grad.to_local().t().contiguous().t()  # The second rank's one row is contiguous either way.
    ours[0].grad = DTensor.from_local(by_columns, mesh, [Shard(0)], shape=plain[0].shape, stride=(4, 1))
    with Traffic(group) as traffic:
        optim.LAMB(ours).step()
    assert traffic.names == ["all_reduce"]
    optim.LAMB(plain).step()
    assert_shards_close(ours, plain)


@on_ranks(2)
def test_what_cannot_be_paired_is_refused_and_left_unchanged(group):
    mesh, whole = mesh_of(group), randn(4, 4)
    rows, columns = (spread(whole, mesh, [Shard(axis)]) for axis in range(2))
    partial, out = DTensor.from_local(whole, mesh, [Partial()]), torch.zeros_like(whole)
    for destination, source in [(out, rows), (rows, whole), (rows, columns)]:
        with pytest.raises(ValueError, match="sharded alike"):
            optim.multi_tensor.copy_([destination], [source])
    for call in (lambda: optim.multi_tensor.copy_([out], [partial]), lambda: optim.multi_tensor.norm([partial])):
        with pytest.raises(ValueError, match="partial placement"):
            call()
    assert not out.any()
    assert_shards_close([rows], [whole])


@on_ranks(2, both_backends=False)
def test_the_row_optimizers_refuse_dtensors(group):
    for kind in (optim.SparseSGD, optim.RowwiseAdagrad, optim.SparseAdam):
        with pytest.raises(TypeError, match="does not take DTensors"):
            kind([Parameter(spread(randn(4, 4), mesh_of(group), [Shard(0)]))])


@on_ranks(4, both_backends=False)
def test_a_norm_refuses_a_weight_on_another_mesh(group):
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("data", "tensor"))
    input, weight = spread(randn(4, 6), mesh["data"], [Shard(0)]), spread(randn(6), mesh["tensor"], [Replicate()])
    with pytest.raises(ValueError, match="share the input's mesh"):
        functional.rms_norm(input, 6, weight)


@on_ranks(2, both_backends=False)
def test_an_ema_of_shards_loads_whole_averages(group):
    whole = randn(3, 4)
    ema = optim.EMA([spread(torch.zeros_like(whole), mesh_of(group), [Shard(0)])])
    ema.load_state_dict(optim.EMA([whole]).state_dict())
    assert_shards_close(ema.averages, [whole])


def with_remainders(kind, group):
    model = mlp(7).bfloat16()
    if kind == "sharded optimizer":
        return model, ShardedAdamW(model.parameters(), mesh=mesh_of(group), precision="remainder")
    model = fully_shard(model, mesh=mesh_of(group)) if kind == "fsdp2" else model
    return model, optim.AdamW(model.parameters(), precision="remainder")


def remainders_after_a_step(model, optimizer):
    model(torch.ones(2, 6, device=DEVICE, dtype=torch.bfloat16)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    return own_remainders(model, optimizer)


def own_remainders(model, optimizer):
    remainders = [optimizer.state[param]["remainder"] for param in model.parameters()]
    return [getattr(tensor, "_local_tensor", tensor) for tensor in remainders]


@pytest.mark.parametrize("kind", ["fsdp2", "sharded optimizer", "replicated"])
@on_ranks(1 if DEVICE.type == "cuda" else 4, both_backends=False)  # Torch broadcasts in the default group.
def test_remainders_are_gathered_and_broadcast(group, kind):
    saving, loading, plain = (with_remainders(name, group) for name in (kind, kind, "replicated"))
    expected = remainders_after_a_step(*saving)
    whole = get_optimizer_state_dict(*saving, options=StateDictOptions(full_state_dict=True))
    gathered = [entry["remainder"].short() for entry in whole["state"].values()]
    assert_same(gathered, remainders_after_a_step(*plain))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(*loading, whole if dist.get_rank() == 0 else {}, options=options)
    assert_same(own_remainders(*loading), expected)


@on_ranks(2, both_backends=False)
def test_a_distributed_checkpoint_with_int16_remainders_loads(group, tmp_path):
    saving, loading = (with_remainders("sharded optimizer", group) for _ in range(2))
    expected, saved = remainders_after_a_step(*saving), get_optimizer_state_dict(*saving)
    for entry in saved["state"].values():
        entry["remainder"] = entry["remainder"].short()
    options = {"checkpoint_id": tmp_path, "process_group": group}
    dcp.save(saved, **options)
    dcp.load(state := get_optimizer_state_dict(*loading), **options)
    set_optimizer_state_dict(*loading, state)
    assert_same(own_remainders(*loading), expected)


@pytest.mark.gpu
@on_ranks(1, both_backends=False)
def test_shards_that_fsdp2_offloads_to_the_cpu(group):
    assert place(group) == (0, 1) and dist.get_backend() == "nccl"
    for make in OPTIMIZERS.values():
        results, input = [], randn(3, 6)
        for model in (fully_shard(mlp(), offload_policy=CPUOffloadPolicy()), mlp()):
            optimizer = make(model.parameters(), max_grad_norm=0.5)
            for _ in range(2):
                model(input).square().sum().backward()
                norm = optim.clip_grad_norm_(model.parameters(), 0.1, torch.inf)
                optimizer.step(), optimizer.zero_grad()
                optimizer.load_state_dict(optimizer.state_dict())
            results.append([getattr(tensor, "_local_tensor", tensor).cpu() for tensor in (norm, *model.parameters())])
        assert_close(*results, rtol=1e-4, atol=1e-5)
