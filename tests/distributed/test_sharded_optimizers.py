"""The sharded optimizers against their plain twins on the whole batch."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from rank_support import Traffic, kernels_in_full_run, mesh_of, on_ranks, place, uneven, whole
from support import DEVICE, HALF, assert_same, full, randn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchweld import optim, sparsity
from torchweld.distributed import ShardedAdam, ShardedAdamW, ShardedLAMB

TWINS = {ShardedAdam: optim.Adam, ShardedAdamW: optim.AdamW, ShardedLAMB: optim.LAMB}
OPTIONS = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3, "max_grad_norm": 0.5}
TINY_BUCKETS = 100 / 2**20


class Model(torch.nn.Module):
    """Its parameters split unevenly or leave empty shards; one is a scalar, one channels-last and one empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = torch.nn.Conv2d(2, 7, 2).to(memory_format=torch.channels_last)
        self.out, self.gain = torch.nn.Linear(7, 1), torch.nn.Parameter(torch.tensor(1.5))
        self.nothing = torch.nn.Parameter(torch.empty(0, 3))
        self.to(DEVICE)

    def forward(self, input):
        return (self.out(self.conv(input).flatten(1).tanh()) * self.gain).square().sum()


def batch(seed):
    return torch.randn(6, 2, 2, 2, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def own_loss(model, group, seed):
    return model(batch(seed)[uneven(group, 6)[1]]) * place(group)[1]


def twins(group, kind=ShardedAdamW, mesh=None, **options):
    ours, plain = Model(), Model()
    sharded = kind(ours.parameters(), mesh=mesh or mesh_of(group), bucket_cap_mb=TINY_BUCKETS, **OPTIONS, **options)
    return ours, sharded, plain, TWINS[kind](plain.parameters(), **OPTIONS)


def step_both(group, ours, sharded, plain, optimizer, seeds):
    for seed in seeds:
        own_loss(ours, group, seed).backward()
        sharded.step()
        plain(batch(seed)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.state_dict(), plain.state_dict())
    assert_close(sharded.grad_norm, optimizer.grad_norm)


@pytest.mark.parametrize("kind", [full(ShardedAdam), ShardedLAMB])
@on_ranks()
def test_equals_one_process(group, kind):
    ours, sharded, plain, optimizer = twins(group, kind)
    step_both(group, ours, sharded, plain, optimizer, range(2))
    assert_close(whole(sharded.state[ours.conv.weight]["exp_avg"]), optimizer.state[plain.conv.weight]["exp_avg"])
    assert all(param.grad is None for param in ours.parameters())


@kernels_in_full_run
@on_ranks(4)
def test_shards_over_one_group_and_replicates_over_another(group):
    ours, sharded, *others = twins(group, ShardedLAMB, init_device_mesh(DEVICE.type, (2, 2)))
    step_both(group, ours, sharded, *others, range(2))
    assert len(sharded.state[ours.conv.bias]["exp_avg"].to_local()) == [4, 3][place(group)[0] % 2]


@kernels_in_full_run
@on_ranks(3)
def test_accumulates_with_and_without_no_sync(group):
    ours, sharded, plain, optimizer = twins(group)
    own_loss(ours, group, 9).backward()
    sharded.zero_grad()
    own_loss(ours, group, 0).backward()
    own_loss(ours, group, 1).backward()
    with sharded.no_sync(), Traffic(group) as traffic:
        own_loss(ours, group, 2).backward()
    assert traffic.calls == []
    sum(plain(batch(seed)) for seed in range(3)).backward()
    sharded.step(), optimizer.step()
    assert_close(sharded.grad_norm, optimizer.grad_norm)
    assert_close(ours.state_dict(), plain.state_dict())


@kernels_in_full_run
@on_ranks(3)
def test_a_parameter_is_stepped_if_any_rank_used_it(group):
    rank, ranks = place(group)
    params, copies = ([torch.nn.Parameter(torch.ones(5, device=DEVICE)) for _ in range(3)] for _ in range(2))
    sharded = ShardedAdamW(params, mesh=mesh_of(group), bucket_cap_mb=1e-6, **OPTIONS)
    if rank < 2:  # The third rank has no backward at all, and no rank uses the third parameter.
        (params[rank].sum() * ranks).backward()
    (copies[0].sum() + copies[1].sum()).backward()
    sharded.step(), optim.AdamW(copies, **OPTIONS).step()
    assert_close(params, copies)
    assert params[2] not in sharded.state


@kernels_in_full_run
@on_ranks(2)
def test_follows_changes_to_the_model(group):
    ours, plain = Model(), Model()
    ours.gain.data += place(group)[0]
    for model in (ours, plain):
        model.conv.bias.requires_grad_(False)
    abandoned = ShardedAdam(ours.parameters(), mesh=mesh_of(group))
    assert ours.gain == 1.5
    sharded = ShardedAdamW([ours.gain, *ours.conv.parameters()], mesh=mesh_of(group), **OPTIONS)
    optimizer = optim.AdamW([plain.gain, *plain.conv.parameters()], **OPTIONS)
    for model, stepper in ((ours, sharded), (plain, optimizer)):
        stepper.add_param_group({"params": model.out.parameters(), "lr": 0.1})
    step_both(group, ours, sharded, plain, optimizer, [0])
    for model in (ours, plain):
        model.load_state_dict(Model().state_dict())
        model.conv.bias.requires_grad_(True)
    step_both(group, ours, sharded, plain, optimizer, [1])
    assert not abandoned.state


@kernels_in_full_run
@on_ranks(2)
def test_reentrant_checkpoints_of_a_shared_layer(group):
    ours, sharded, plain, optimizer = twins(group)
    for model, stepper in ((ours, sharded), (plain, optimizer)):
        inputs = [batch(seed).requires_grad_() for seed in range(2)]
        sum(checkpoint(model, input, use_reentrant=True) for input in inputs).backward()
        stepper.step()
    assert_close(sharded.grad_norm, optimizer.grad_norm)
    assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(3)
def test_an_overflow_on_one_rank_skips_on_all(group):
    ours, sharded, plain, optimizer = twins(group)
    scaler = optim.GradScaler(DEVICE.type, 64.0)
    for poison in (torch.inf, 0.0):
        loss = own_loss(ours, group, 0) + ours.conv.bias[0] * (poison if place(group)[0] == 2 else 0.0)
        assert_same(ours.state_dict(), plain.state_dict())
        scaler.scale(loss).backward()
        scaler.step(sharded), scaler.update()
        assert scaler.get_scale() == 32
    plain(batch(0)).backward()
    optimizer.step()
    assert_close(ours.state_dict(), plain.state_dict())

    for scaler in (torch.amp.GradScaler(DEVICE.type), optim.GradScaler(DEVICE.type)):
        scaler.scale(own_loss(ours, group, 0)).backward()
        scaler.unscale_(sharded)
        with pytest.raises(RuntimeError, match="do not call unscale_"):
            scaler.step(sharded)
    assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(2)
def test_half_weights_keep_sharded_masters(group):
    ours = torch.nn.Parameter(randn(5, 3, dtype=HALF))
    plain = copy.deepcopy(ours)
    sharded = ShardedAdamW([ours], mesh=mesh_of(group), precision="master")
    optimizer = optim.AdamW([plain], precision="master")
    for _ in range(2):
        for param, stepper in ((ours, sharded), (plain, optimizer)):
            param.square().sum().backward()
            stepper.step(), stepper.zero_grad()
    assert_close(whole(sharded.state[ours]["master"]), optimizer.state[plain]["master"])
    assert_same(ours, plain)


@on_ranks(2)
def test_pruned_weights_stay_pruned_and_their_gradients_count_in_no_norm(group):
    layer = torch.nn.Conv2d(16, 8, 2, device=DEVICE).to(memory_format=torch.channels_last)
    plain, input = copy.deepcopy(layer), randn(3, 16, 2, 2)
    optimizers = (
        ShardedLAMB(layer.parameters(), mesh=mesh_of(group), **OPTIONS),
        optim.LAMB(plain.parameters(), **OPTIONS),
    )
    for model, optimizer in zip((layer, plain), optimizers, strict=True):
        pruner = sparsity.Pruner(model)
        pruner.prune(), pruner.attach(optimizer)
        for _ in range(2):
            model(input).square().sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(layer.weight != 0, pruner.masks["weight"])
    assert_close(layer.state_dict(), plain.state_dict())
    assert_close(*(optimizer.grad_norm for optimizer in optimizers))


@pytest.mark.parametrize("reduce_dtype", [None, torch.bfloat16])
@on_ranks()
def test_bytes_sent_and_held(group, reduce_dtype):
    ranks, layers = place(group)[1], torch.nn.Sequential(*(torch.nn.Linear(48, 48, False) for _ in range(3))).to(DEVICE)
    plain, input = copy.deepcopy(layers), randn(2, 48)
    sharded = ShardedAdam(layers.parameters(), mesh=mesh_of(group), bucket_cap_mb=1e-6, reduce_dtype=reduce_dtype)
    count, item, sent_before_the_first_layer = 3 * 48 * 48, (reduce_dtype or torch.float32).itemsize, []
    layers[0].weight.register_hook(lambda _: sent_before_the_first_layer.extend(traffic.names))
    with Traffic(group) as traffic:
        layers(input).sum().backward()
        sharded.step()
    assert sent_before_the_first_layer == ["reduce_scatter"] * 2
    assert traffic.bytes == (ranks - 1) * (count // ranks * (item + 4) + 3 * item)
    held = [value.to_local() for state in sharded.state.values() for value in state.values() if value.dim()]
    held += [flat for bucket in sharded._reducer.buckets for flat in (bucket._weights, bucket._sums)]
    assert sum(tensor.nbytes for tensor in held) == 16 * count // ranks + 3 * 4
    plain(input).sum().backward()
    rounding = {"rtol": 2**-6, "atol": 0} if reduce_dtype else {}
    assert_close(whole(sharded.state[layers[0].weight]["exp_avg"]), 0.1 * plain[0].weight.grad, **rounding)


def saved_model():
    model = Model()
    del model.nothing
    return model


@kernels_in_full_run
@on_ranks(4)
def test_a_checkpoint_loads_at_another_world_size(group, tmp_path):
    ours, plain = saved_model(), saved_model()
    sharded, optimizer = ShardedLAMB(ours.parameters(), **OPTIONS), optim.LAMB(plain.parameters(), **OPTIONS)
    step_both(group, ours, sharded, plain, optimizer, [0])
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(ours, sharded), strict=True)), checkpoint_id=tmp_path)
    group = torch.distributed.new_group([0, 1, 2])
    if torch.distributed.get_rank() < 3:
        ours = saved_model()
        sharded = ShardedLAMB(ours.parameters(), mesh=mesh_of(group), lr=1.0)
        weights, state = get_state_dict(ours, sharded)
        dcp.load(saved := {"model": weights, "optimizer": state}, checkpoint_id=tmp_path, process_group=group)
        set_state_dict(ours, sharded, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        step_both(group, ours, sharded, plain, optimizer, [1])
        sharded.load_state_dict(optimizer.state_dict())
        step_both(group, ours, sharded, plain, optimizer, [2])


@on_ranks(2)
def test_bad_arguments(group):
    params = [torch.nn.Parameter(torch.ones(2, 2, device=DEVICE))]
    for options, message in [
        ({"mesh": group}, "DeviceMesh"),
        ({"reduce_dtype": torch.int8}, "reduce_dtype"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb"),
        ({"lr": -1}, "lr"),
    ]:
        with pytest.raises(ValueError, match=message):
            ShardedAdam(params, **options)
    sharded = ShardedAdam(params, mesh=mesh_of(group))
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(sharded)
    with pytest.raises(ValueError, match="takes them during backward"):
        optim.LARC(sharded)
    with pytest.raises(RuntimeError, match="sparse"):
        torch.nn.functional.embedding(torch.tensor([0], device=DEVICE), params[0], sparse=True).sum().backward()


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedAdam([torch.ones(1, requires_grad=True)])
