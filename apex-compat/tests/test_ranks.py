"""What works across ranks, on four processes over gloo, against one process that has the whole batch."""

import copy
import datetime
import functools
import itertools
import math
import os
import pickle
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from unittest import mock

import old_states
import oracles
import pytest
import torch
import torch.distributed as dist
from oracles import assert_close, saved_and_loaded
from processes import CONTEXT
from support import DEVICE, assert_same, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp, parallel
from apex.contrib import bottleneck, cudnn_gbn, groupbn, peer_memory
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_adam_v3 import DistributedFusedAdamV3
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.optimizers import FusedAdam, FusedLAMB

RANKS = 4
BODIES = []


def on_ranks(body):
    BODIES.append(body)
    return body


def _join(rank, folder):
    os.environ.update(TORCHWELD_BACKEND="auto", TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", datetime.timedelta(seconds=120), RANKS, rank)


def _run(body):
    torch.manual_seed(0)
    body(dist.get_rank())


def _end(pools):
    for pool in pools:
        for process in pool._processes.values():
            process.kill()
        pool.shutdown()
    pools.clear()


@pytest.fixture(scope="module")
def pools():
    """One process for each rank, kept from test to test."""
    pools = []
    yield pools
    _end(pools)


def network(dtype=torch.float32):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(DEVICE, dtype)


def loss_of(model, step, rank=None):
    """A rank's two rows, or everyone's."""
    x = torch.arange(40.0, device=DEVICE).view(8, 5).mul(step + 1).sin().to(next(model.parameters()).dtype)
    return model(x if rank is None else x[2 * rank : 2 * rank + 2]).float().square().mean()


def gradients(model):
    return [param.grad for param in model.parameters()]


@on_ranks
def ddp_averages(rank):
    whole = network()
    (loss_of(whole, 0) + loss_of(whole, 1)).backward()
    for options in [
        {"message_size": 1},
        {"delay_allreduce": True, "retain_allreduce_buffers": True},
        {"gradient_predivide_factor": 4.0, "gradient_average": False, "allreduce_always_fp32": True},
    ]:
        model = network()
        model.unused = nn.Parameter(randn(2))
        model.register_buffer("own", torch.tensor(rank))
        model[0].weight.data += rank
        wrapped = parallel.DistributedDataParallel(model, **options)
        wrapped.disable_allreduce()
        loss_of(wrapped, 0, rank).backward()
        wrapped.enable_allreduce()
        loss_of(wrapped, 1, rank).backward()
        assert_close(gradients(model)[1:], gradients(whole))
        assert model.own == rank and model.unused.grad is None and "module.0.weight" in wrapped.state_dict()
    model = network()
    reducer = parallel.Reducer(model)
    (loss_of(model, 0, rank) + loss_of(model, 1, rank)).backward()
    reducer.reduce()
    assert_close(gradients(model), gradients(whole))


@on_ranks
def ddp_with_a_layer_that_checkpoints_share(rank):
    def loss(layers, x):
        for _ in range(2):
            x = checkpoint(layers[0], x, use_reentrant=True)
        return layers[1](x).square().mean()

    layers, x = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 1)]).to(DEVICE), randn(4, 3, grad=True)
    whole, wrapped = copy.deepcopy(layers), parallel.DistributedDataParallel(layers, message_size=1)
    loss(whole, x).backward()
    loss(wrapped.module, x[rank : rank + 1]).backward()
    assert_close(gradients(layers), gradients(whole))


@on_ranks
def ddp_with_a_head_that_one_rank_uses_above_a_synchronized_norm(rank):
    def backward(layers, norm):
        hidden = norm(layers[0](x[rank]))
        (layers[1](hidden) if rank == 0 else hidden).sin().sum().backward()

    x, norm = randn(RANKS, 2, 3), parallel.SyncBatchNorm(3, affine=False).to(DEVICE)
    alone = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).to(DEVICE)
    models = [copy.deepcopy(alone) for _ in range(3)]
    backward(alone, norm)
    expected = [torch.zeros_like(param) if param.grad is None else param.grad / RANKS for param in alone.parameters()]
    for grad in expected:
        dist.all_reduce(grad)
    wrappers = [
        parallel.DistributedDataParallel(models[0], message_size=1),
        parallel.DistributedDataParallel(models[1], retain_allreduce_buffers=True),
        parallel.Reducer(models[2]),
    ]
    for model in models:
        backward(model, norm)
    wrappers[2].reduce()
    assert_close(list(map(gradients, models)), [expected] * 3)


@on_ranks
def each_gradient_is_sent_once(rank):
    layers = nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in range(3)).to(DEVICE)
    wrapped, hidden = parallel.DistributedDataParallel(layers, message_size=1), randn(2, 3, grad=True)
    for layer in wrapped.module:
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        hidden.sum().backward()
    assert all_reduce.call_count == 3

    model, whole, groups = network(), network(), _replicated_pairs()
    optimizer = DistributedFusedAdam(model.parameters(), **groups)
    for step in range(2):  # A second backward adds to gradients that the replicas have already summed.
        loss_of(whole, step).backward()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            loss_of(model, step, rank).backward()
            norms = [optimizer.grad_norm(), optimizer.clip_grad_norm(1.0)]
            if step == 1:
                optimizer.step()
        assert sum(call.args[0].numel() > 30 for call in all_reduce.call_args_list) == 1
        assert_close(norms, [nn.utils.get_total_norm(gradients(whole))] * 2)


@on_ranks
def amp_under_ddp_skips_on_every_rank(rank):
    model = network()
    model, optimizer = amp.initialize(
        model, FusedAdam(model.parameters()), opt_level="O2", verbosity=0, max_loss_scale=8
    )
    model = parallel.DistributedDataParallel(model)
    for factor in (math.inf if rank == 2 else 1.0, 1.0):
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model, 0, rank) * factor, optimizer) as loss:
            loss.backward()
        grads = [param.grad for param in amp.master_params(optimizer)]
        optimizer.step()
    whole = network()
    loss_of(whole, 0).backward()
    assert_close(grads, gradients(whole), 2e-3)
    assert optimizer.param_groups[0]["step"] == 1


@on_ranks
def amp_accumulates_under_torchs_ddp_whose_gradients_view_its_buckets(rank):
    whole, model = network(), network()
    model, optimizer = amp.initialize(model, FusedAdam(model.parameters()), opt_level="O0", loss_scale=8.0)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in range(4):
        loss_of(whole, step).backward()
        with amp.scale_loss(loss_of(model, step, rank), optimizer) as loss:
            loss.backward()
        assert_close(gradients(model), gradients(whole))
        if step == 1:
            model.zero_grad()
            whole.zero_grad()


@on_ranks
def batch_norms_share_statistics_within_their_group(rank):
    x, pair = randn(4, 2, 3, 2, 3), slice(rank // 2 * 2, rank // 2 * 2 + 2)
    for norm, sharing, last in [
        (parallel.convert_syncbn_model(nn.Sequential(nn.BatchNorm2d(3)), channel_last=True), slice(0, 4), True),
        (
            parallel.convert_syncbn_model(parallel.SyncBatchNorm(3), parallel.create_syncbn_process_group(2)),
            pair,
            False,
        ),
        (cudnn_gbn.GroupBatchNorm2d(3, 2), pair, False),
        (groupbn.BatchNorm2d_NHWC(3, bn_group=2), pair, True),
        (groupbn.BatchNorm2d_NHWC(3), slice(rank, rank + 1), True),
    ]:
        own, together, axis = x[rank].clone().requires_grad_(), x[sharing].clone().requires_grad_(), 3 if last else 1
        out = norm.to(DEVICE)(own)
        expected = nn.BatchNorm2d(3).to(DEVICE)(together.flatten(0, 1).movedim(axis, 1)).movedim(1, axis)
        for result in (out, expected):
            result.sin().sum().backward()
        place = rank - sharing.start
        assert_close([out, own.grad], [expected.view_as(together)[place], together.grad[place]])


def _replicated_pairs():
    shards, replicas = (dist.new_subgroups_by_enumeration(groups)[0] for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    return {"distributed_process_group": shards, "redundant_process_group": replicas}


@on_ranks
def distributed_adam_clips_skips_and_resumes_on_another_mesh(rank):
    whole, model, numbers = network(), network(), {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}
    oracle, scaler = torch.optim.AdamW(whole.parameters(), **numbers), torch.amp.GradScaler(DEVICE.type, 64.0)
    optimizer = DistributedFusedAdam(model.parameters(), **numbers, **_replicated_pairs())
    for step, factor in enumerate([1.0, math.inf if rank == 1 else 1.0, 1.0, 1.0]):
        optimizer.zero_grad()
        with optimizer.no_sync():
            scaler.scale(loss_of(model, step, rank) * factor).backward()
        scaler.scale(loss_of(model, 9, rank)).backward()
        optimizer.unscale_grads(grad_scaler=scaler)
        norm = optimizer.clip_grad_norm(0.1)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            oracle.zero_grad()
            (loss_of(whole, step) + loss_of(whole, 9)).backward()
            assert_close(norm, nn.utils.clip_grad_norm_(whole.parameters(), 0.1))
            oracle.step()
        if step == 2:
            state, model = saved_and_loaded(optimizer.state_dict()), network()
            optimizer = DistributedFusedAdam(model.parameters(), overlap_grad_sync=False)
            optimizer.load_state_dict(state)
    assert_close(list(model.parameters()), list(whole.parameters()))
    with pytest.raises(ValueError, match="no state of Apex's"):
        optimizer.load_state_dict(oracle.state_dict())
    assert state["format"] == 2 and state["state"]["step"] == 2 and scaler.get_scale() == 32
    assert {name: value.shape for name, value in state["state"][0].items()} == dict.fromkeys(
        ("param", "exp_avg", "exp_avg_sq"), (7, 5)
    )


@on_ranks
def distributed_adam_keeps_fp32_weights_for_a_bf16_model(rank):
    for options in ({}, {"store_params": False, "store_param_remainders": True}):
        weight, slope = randn(5, 3, dtype=torch.bfloat16, grad=True), torch.full((5, 3), 0.25, device=DEVICE)
        exact, state = weight.detach().float().requires_grad_(), None
        oracle = torch.optim.Adam([exact], 1e-3, eps=1.0)
        for _ in range(2):
            optimizer = DistributedFusedAdam([weight], 1e-3, eps=1.0, average_grad_sync=False, **options)
            if state:
                optimizer.load_state_dict(state)
            (weight * slope).sum().backward()
            optimizer.step()
            exact.grad, state = RANKS * slope, optimizer.state_dict()
            oracle.step()
        assert_close(state["state"][0]["param"], exact.cpu(), 1e-6)


@on_ranks
def distributed_lamb_follows_the_plain_one(rank):
    for group_size in (0, 2):
        whole, model, numbers = network(), network(), {"eps": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.1}
        oracle = FusedLAMB(whole.parameters(), 0.05, **numbers)
        optimizer = DistributedFusedLAMB(model.parameters(), 0.05, **numbers, dwu_group_size=group_size)
        optimizer.set_global_scale(torch.tensor([8.0], device=DEVICE))
        for step, factor in enumerate([8.0, math.nan, 8.0]):
            (loss_of(model, step, rank) * factor).backward()
            optimizer.complete_reductions()
            optimizer.step()
            assert optimizer._overflow_buf == (step == 1)
            if step != 1:
                oracle.zero_grad()
                loss_of(whole, step).backward()
                oracle.step()
            optimizer._lr, oracle.param_groups[0]["lr"] = torch.tensor(0.02, device=DEVICE), 0.02
        assert_close(list(model.parameters()), list(whole.parameters()))


@on_ranks
def distributed_lamb_as_mlperf_calls_it(rank):
    for clip_after_ar in (True, False):
        model, numbers = network(), {"eps": 0.01, "weight_decay": 0.1}
        optimizer = DistributedFusedLAMB(model.parameters(), **numbers, max_grad_norm=0.1, clip_after_ar=clip_after_ar)
        optimizer.set_global_scale(8.0)
        whole, scaler = copy.deepcopy(model.half()).float(), torch.amp.GradScaler(DEVICE.type, 8.0)
        oracle = FusedLAMB(whole.parameters(), **numbers, max_grad_norm=0.1 * clip_after_ar)
        for step, event in enumerate(["warm up", "step", "overflow", "step"]):
            optimizer._lr = 0.01 * (optimizer.state_dict()["step"] + 1)
            loss = loss_of(model, step, rank) * (math.inf if event == "overflow" and rank == 1 else 1.0)
            optimizer._lazy_init_stage1()
            scaler.scale(loss).backward()
            optimizer._lazy_init_stage2()
            if event == "warm up":
                optimizer.zero_grad()
            optimizer.set_global_scale(scaler._get_scale_async())
            optimizer.complete_reductions()
            scaler.step(optimizer), scaler.update()
            if event == "step":
                parts = [torch.autograd.grad(loss_of(whole, step, one), whole.parameters()) for one in range(RANKS)]
                limit = math.inf if clip_after_ar else 0.1
                shares = [min(1.0, limit / nn.utils.get_total_norm(part).item()) / RANKS for part in parts]
                for param, *grads in zip(whole.parameters(), *parts, strict=True):
                    param.grad = sum(share * grad for share, grad in zip(shares, grads, strict=True))
                oracle.param_groups[0]["lr"] = 0.01 if step == 1 else 0.02
                oracle.step()
        state = optimizer.state_dict()["state"]
        assert optimizer._step == 2 and scaler.get_scale() == 4
        assert_close([state[key]["param"] for key in range(4)], [param.cpu() for param in whole.parameters()], 1e-4)
        assert_close(state[0]["exp_avg"], oracle.state[whole[0].weight]["exp_avg"].cpu(), 2e-3)


@on_ranks
def distributed_adam_shows_its_options_and_syncs_on_every_rank(rank):
    model, groups = network(), _replicated_pairs()
    optimizer = DistributedFusedAdam(model.parameters(), overlap_param_sync=True, **groups)
    assert (optimizer.distributed_rank, optimizer.distributed_size, optimizer.redundant_size) == (rank % 2, 2, 2)
    assert optimizer.overlap_param_sync and optimizer.process_group is dist.group.WORLD
    assert optimizer.parameter(0, 1) is model[0].bias
    optimizer.overlap_grad_sync = False
    if rank == 0:
        model[0].bias.sum().backward()
        assert model[0].bias.grad is not None
    optimizer.grad_sync()
    dist.barrier(groups["distributed_process_group"])
    assert optimizer.grad_norm().item() == pytest.approx(7**0.5 / RANKS)


@on_ranks
def distributed_adam_of_2020_clips_skips_and_reverts(rank):
    summing = {"weight_decay": 0.1, "predivide": False, "overlap_reductions": False, "dwu_group_size": 2}
    for kind, by_position, by_name, inside, limit, factor in [
        (DistributedFusedAdam, (True, 0.1, 0.1), {}, True, 0.1, 1),
        (DistributedFusedAdam, (False, 0.1), {}, False, math.inf, 1),
        (DistributedFusedAdamV3, (), summing, False, math.inf, RANKS),
    ]:
        whole, model, count = network(), network(), 0
        moments = [[torch.zeros_like(param) for _ in range(2)] for param in whole.parameters()]
        optimizer = kind(model.parameters(), 0.05, True, (0.8, 0.9), 0.01, *by_position, **by_name)
        optimizer.set_global_scale(8.0)
        for step, event in enumerate(["step", "overflow", "leave out", "step", "undo", "drop", "step"]):
            broken = event in ("overflow", "leave out")
            model.zero_grad(), whole.zero_grad()
            (loss_of(model, step, rank) * (math.inf if broken and rank == 1 else 8.0)).backward()
            optimizer.complete_reductions()
            (loss_of(whole, step) * factor).backward()
            norm = nn.utils.clip_grad_norm_(whole.parameters(), limit).item()
            assert (
                not math.isfinite(optimizer.L2_grad_norm)
                if broken
                else optimizer.L2_grad_norm == pytest.approx(8 * norm, 1e-4)
            )
            if event not in ("leave out", "drop"):
                optimizer.step(skip_overflow_check=event == "undo")
                assert optimizer.peek_overflow == optimizer.has_overflow == broken
            if event in ("overflow", "undo", "drop"):
                optimizer.revert_step()
            count += event == "step"
            for param, state in zip(whole.parameters(), moments, strict=True) if event == "step" else ():
                oracles.early_adam(param.data, param.grad, *state, count, 0.05, (0.8, 0.9), 0.01, 0.1, inside)
            assert_close(list(model.parameters()), list(whole.parameters()))
    groups = [{**optimizer.param_groups[0], "lr": 0.5, "params": [0, 1, 2, 3]}]
    with pytest.warns(UserWarning, match="no moments"):
        optimizer.load_state_dict({"state": {key: {"step": 3} for key in range(4)}, "param_groups": groups})
    assert optimizer.param_groups[0]["lr"] == 0.5 and optimizer.state_dict()["state"]["step"] == 0


def _trained(optimizer, params):
    """The state after one more step."""
    sum((param.float() - 1).square().sum() for param in params).backward()
    optimizer.step()
    return optimizer.state_dict()["state"]


def _check_resumes(build, state, saved, dtype):
    """`saved` must do what the whole `state` does in format 2."""
    results = []
    for old in (False, True):
        params = old_states.model(state, dtype)
        optimizer = build(params)
        optimizer.load_state_dict(saved if old else {**optimizer.state_dict(), "state": state})
        results.append(_trained(optimizer, params))
    assert_close(*results, 0)
    assert results[1]["step"] == state["step"] + 1


@on_ranks
def distributed_adam_loads_format_1(rank):
    state = old_states.whole([(9, 20), (7,), (), (3, 30)])
    for remainders in (False, True):
        build = functools.partial(DistributedFusedAdam, store_params=not remainders, store_param_remainders=remainders)
        own = [old_states.buckets(state, rank, RANKS, remainders) for rank in range(RANKS)]
        gathered = old_states.gathered([old_states.buckets(state, rank, 3, remainders) for rank in range(3)])
        for saved in (saved_and_loaded(gathered), own[rank]):
            _check_resumes(build, state, saved, torch.bfloat16)
    optimizer = build(old_states.model(state, torch.bfloat16))
    for saved in (own[0], old_states.gathered(own[:-1])):
        with pytest.raises(ValueError, match="do not make up"):
            optimizer.load_state_dict(saved)
    with pytest.raises(pickle.UnpicklingError):
        optimizer.load_state_dict(old_states.gathered([{**own[0], "foreign": datetime.timedelta(1)}]))


@on_ranks
def flat_shards_load_where_the_weights_show_their_layout(rank):
    state = old_states.whole([(50, 41), (7,), (7,), (4, 30, 3, 3)])
    options = {"lr": 0.1, "dwu_num_blocks": 2, "dwu_num_chunks": 1}
    lamb, adam = (functools.partial(kind, **options) for kind in (DistributedFusedLAMB, DistributedFusedAdam))
    for build, order, ranks in [(lamb, [2, 3, 0, 1], 2), (adam, [0, 1, 2, 3], 4)]:
        _check_resumes(build, state, old_states.flat(state, order, rank % ranks, ranks, 2), torch.float16)

    params, saved = old_states.model(state, torch.float16), old_states.flat(state, [2, 3, 0, 1], rank, RANKS, 2)
    for optimizer, shard in [
        (lamb(params), old_states.flat(state, [2, 3, 0, 1], 0, RANKS, 2)),
        (lamb(params, dwu_num_blocks=4), saved),
        (lamb(params[:1] + params[2:]), saved),
        (lamb([nn.Parameter(param + 1) for param in params]), saved),
    ]:
        with pytest.raises(ValueError, match="do not match"):
            optimizer.load_state_dict(shard)

    state[2]["param"] = state[1]["param"]
    saved = old_states.flat(state, [3, 2, 1, 0], rank, RANKS, 2)
    with pytest.raises(ValueError, match="ambiguous"):
        lamb(old_states.model(state, torch.float16)).load_state_dict(saved)

    def ordered(params):
        places = dict(zip(params, [3, 2, 1, 0], strict=True))
        return lamb(params, set_param_views_to_flat_buffer=True, param_order=places)

    _check_resumes(ordered, state, saved, torch.float16)


@on_ranks
def a_spatial_bottleneck_equals_the_whole_one(rank):
    row, group = [rank // 2 * 2, rank // 2 * 2 + 1], parallel.create_syncbn_process_group(2)
    for exchanger, rows in [
        (bottleneck.HaloExchangerSendRecv(range(RANKS), rank), 2),
        (bottleneck.HaloExchangerAllGather(row, rank % 2, group), 4),
        (bottleneck.HaloExchangerPeer(row, rank % 2, None, True), 4),
    ]:
        place, x = exchanger.rank_in_group, randn(2, 8, 4, 4, grad=True)
        arguments = exchanger.group_size, place, None, exchanger, 1, False
        whole = bottleneck.Bottleneck(4, 3, 6, 2, explicit_nhwc=True).to(DEVICE)
        split = bottleneck.SpatialBottleneck(4, 3, 6, 2, explicit_nhwc=True, spatial_parallel_args=arguments).to(DEVICE)
        split.load_state_dict(whole.state_dict())
        own = x.detach().split(rows, 1)[place].requires_grad_()
        out, expected = split(own), whole(x)
        for result in (out, expected):
            result.sin().sum().backward()
        assert_close([out, own.grad], [expected.split(rows // 2, 1)[place], x.grad.split(rows, 1)[place]])


@on_ranks
def peers_see_each_others_memory_and_fill_halos(rank):
    pool = peer_memory.PeerMemoryPool(256, 256, [rank // 2 * 2, rank // 2 * 2 + 1])
    tensors = pool.allocate_peer_tensors([1, 3, 2, 2], torch.float16, True, True)
    tensors[rank % 2].fill_(rank)
    torch.get_device_module(DEVICE).synchronize()
    dist.barrier()
    assert tensors[1 - rank % 2].eq(rank ^ 1).all() and tensors[0].is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(MemoryError, match="dynamic"):
        pool.allocate_peer_tensors([1], torch.int32, False, True)
    pool.reset()
    assert pool.allocate_peer_tensors([1], torch.int32, False, True)[0].data_ptr() == tensors[0].data_ptr()

    image = nn.functional.pad(randn(1, 2, 3, 8), (1, 1))
    expected = image[..., 2 * rank : 2 * rank + 4]
    own = nn.functional.pad(expected[..., 1:-1], (1, 1), value=9.0)
    exchanger = peer_memory.PeerHaloExchanger1d(range(RANKS), rank, pool, 1)
    exchanger(own, H_split=False)
    assert_same(own, expected)
    assert exchanger.peer_pool is pool and (exchanger.peer_rank, exchanger.low_zero) == (rank, rank == 0)

    peer = bottleneck.HaloExchangerPeer(range(RANKS), rank, pool, False)
    assert peer.peer_pool is pool and peer.left_rank == rank - 1
    for explicit_nhwc, H_split in itertools.product((False, True), repeat=2):
        padded = expected.movedim(3, (2 if H_split else 3) - explicit_nhwc)
        inner = expected[..., 1:-1].movedim(3, (2 if H_split else 3) - explicit_nhwc)
        assert_same(bottleneck.halo_exchangers.HaloPadder(peer)(inner, 1, explicit_nhwc, H_split), padded)


@on_ranks
def the_optimizers_take_dtensors(rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, whole = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type), randn(6, 3, grad=True)
    split = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)], src_data_rank=None))
    whole.grad = randn(6, 3)
    split.grad = distribute_tensor(whole.grad, mesh, [Shard(0)], src_data_rank=None)
    for param in (whole, split):
        FusedLAMB([param], 0.1).step()
    assert_close(split.to_local(), whole[2 * rank : 2 * rank + 2])


@pytest.mark.parametrize("body", BODIES)
def test_on_ranks(body, pools, tmp_path):
    pools[:] = pools or [ProcessPoolExecutor(1, CONTEXT, _join, (rank, tmp_path)) for rank in range(RANKS)]
    for result in wait([pool.submit(_run, body) for pool in pools], return_when=FIRST_EXCEPTION).done:
        if result.exception():  # The other ranks may be stuck in a collective.
            _end(pools)
        result.result()
