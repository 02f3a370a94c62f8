"""Data parallelism, amp and batch norms over ranks, against one process that has the whole batch."""

import copy
import math
from unittest import mock

import torch
import torch.distributed as dist
from four_ranks import RANKS, gradients, loss_of, network, on_ranks, replicated_pairs
from oracles import assert_close
from support import DEVICE, randn
from torch import nn
from torch.utils.checkpoint import checkpoint

from apex import amp, parallel
from apex.contrib import cudnn_gbn, groupbn
from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam
from apex.optimizers import FusedAdam


@on_ranks
def test_ddp_averages(rank):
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
def test_ddp_with_a_layer_that_checkpoints_share(rank):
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
def test_ddp_with_a_head_that_one_rank_uses_above_a_synchronized_norm(rank):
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
def test_each_gradient_is_sent_once(rank):
    layers = nn.ModuleList(nn.Linear(3, 3, bias=False) for _ in range(3)).to(DEVICE)
    wrapped, hidden = parallel.DistributedDataParallel(layers, message_size=1), randn(2, 3, grad=True)
    for layer in wrapped.module:
        hidden = checkpoint(layer, hidden, use_reentrant=True)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        hidden.sum().backward()
    assert all_reduce.call_count == 3

    model, whole, groups = network(), network(), replicated_pairs()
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
def test_amp_under_ddp_skips_on_every_rank(rank):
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
def test_amp_accumulates_under_torchs_ddp_whose_gradients_view_its_buckets(rank):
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
def test_batch_norms_share_statistics_within_their_group(rank):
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
