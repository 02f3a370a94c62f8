"""The sharded optimizers over ranks, against one process that has the whole batch."""

import copy
import math

import oracles
import pytest
import torch
import torch.distributed as dist
from four_ranks import RANKS, loss_of, network, on_ranks, replicated_pairs
from oracles import assert_close, saved_and_loaded
from support import DEVICE, randn
from torch import nn

from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.contrib.optimizers.distributed_fused_adam_v3 import DistributedFusedAdamV3
from apex.contrib.optimizers.distributed_fused_lamb import DistributedFusedLAMB
from apex.optimizers import FusedLAMB


@on_ranks
def test_distributed_adam_clips_skips_and_resumes_on_another_mesh(rank):
    whole, model, numbers = network(), network(), {"lr": 0.05, "eps": 0.01, "weight_decay": 0.1}
    oracle, scaler = torch.optim.AdamW(whole.parameters(), **numbers), torch.amp.GradScaler(DEVICE.type, 64.0)
    optimizer = DistributedFusedAdam(model.parameters(), **numbers, **replicated_pairs())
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
def test_distributed_adam_keeps_fp32_weights_for_a_bf16_model(rank):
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
def test_distributed_lamb_follows_the_plain_one(rank):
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
def test_distributed_lamb_as_mlperf_calls_it(rank):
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
def test_distributed_adam_shows_its_options_and_syncs_on_every_rank(rank):
    model, groups = network(), replicated_pairs()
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
def test_distributed_adam_of_2020_clips_skips_and_reverts(rank):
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


@on_ranks
def test_the_optimizers_take_dtensors(rank):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, whole = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type), randn(6, 3, grad=True)
    split = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, [Shard(0)], src_data_rank=None))
    whole.grad = randn(6, 3)
    split.grad = distribute_tensor(whole.grad, mesh, [Shard(0)], src_data_rank=None)
    for param in (whole, split):
        FusedLAMB([param], 0.1).step()
    assert_close(split.to_local(), whole[2 * rank : 2 * rank + 2])
