"""Experts dealt out to ranks, against the same layer on one."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fp8_support import let_any_experts_take_fp8
from rank_support import Traffic, kernels_in_full_run, mesh_of, on_ranks, place, uneven, whole
from support import DEVICE, assert_same, full, randn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from torchweld import nn, optim
from torchweld._ops.dense.experts import fp8_choice
from torchweld.distributed import ShardedMixtureOfExperts

SIZES = 8, 4, 5, 2  # Four ranks hold two, two, one and none of the five experts.


def twins(group, **options):
    torch.manual_seed(0)
    ours = ShardedMixtureOfExperts(*SIZES, process_group=group, device=DEVICE, **options)
    torch.manual_seed(0)
    return ours, nn.MixtureOfExperts(*SIZES, device=DEVICE, **options)


def whole_state(module):
    return {name: whole(value) for name, value in module.state_dict().items()}


@kernels_in_full_run
@pytest.mark.parametrize("routing", ["any", "first rank only"])
@on_ranks(full(2), 4, pytest.param(1, marks=pytest.mark.gpu))
def test_equals_one_process(group, routing):
    (_, ranks), (_, own), (ours, plain) = place(group), uneven(group, 9), twins(group, bias=True)
    assert_same(whole_state(ours), dict(plain.state_dict()))
    for param in plain.parameters():
        torch.nn.init.normal_(param, std=0.3)
    ours.load_state_dict(plain.state_dict())
    input, weights, upstream = randn(9, 8, grad=True), randn(9, 3, grad=True), randn(9, 8)
    ids = torch.randint(6 if routing == "any" else 2, (9, 3), device=DEVICE)
    own_input, own_weights = (tensor.detach()[own].requires_grad_() for tensor in (input, weights))
    out, expected = ours.experts(own_input, ids[own], own_weights), plain.experts(input, ids, weights)
    out.backward(upstream[own] * ranks), expected.backward(upstream)
    assert_close(out, expected[own])
    assert_close([own_input.grad, own_weights.grad], [input.grad[own] * ranks, weights.grad[own] * ranks])
    assert_close(*([whole(param.grad) for param in layer.experts.parameters()] for layer in (ours, plain)))


@pytest.mark.full
@on_ranks(2)
def test_only_a_rank_whose_experts_get_enough_tokens_takes_fp8(group):
    torch.manual_seed(0)
    ours = ShardedMixtureOfExperts(32, 16, 2, 1, process_group=group, device=DEVICE, fp8=True).experts
    input, ids, weights = randn(4, 32), torch.tensor([[0], [0], [0], [1]], device=DEVICE), randn(4, 1)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        let_any_experts_take_fp8(patch)
        patch.setattr(fp8_choice, "FEWEST_ROWS", 3)
        rounded, ours.fp8 = ours(input, ids, weights), False
    exact = ours(input, ids, weights)
    errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
    assert [1e-3 < error < 0.2 for error in errors.tolist()] == [True, True, True, False]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_ranks(2, both_backends=False)
def test_trains_as_one_process_does_with_a_clipped_norm(group, wrapper):
    (rank, ranks), layers = place(group), twins(group)
    ours, plain = (torch.nn.Sequential(layer) for layer in layers)
    if wrapper == "fsdp":
        model = fully_shard(ours, mesh=mesh_of(group), ignored_params=set(layers[0].experts.parameters()))
    else:
        ours._ddp_params_and_buffers_to_ignore = [name for name, _ in ours.named_parameters() if ".experts." in name]
        model = DistributedDataParallel(ours, process_group=group)
    optimizers = [optim.SGD(one.parameters(), lr=1.0, max_grad_norm=1e-3) for one in (ours, plain)]
    for _ in range(2):
        input = randn(ranks, 3, 8)
        for run, batch, optimizer in zip((model, plain), (input[rank], input), optimizers, strict=True):
            run(batch).sin().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close(whole_state(ours), dict(plain.state_dict()), rtol=0, atol=1e-6)


@on_ranks(2, both_backends=False)
def test_wrappers_that_would_mix_up_the_ranks_experts_refuse_them(group):
    for wrap in (
        lambda layer: DistributedDataParallel(layer, process_group=group),
        lambda layer: fully_shard(layer, mesh=mesh_of(group)),
    ):
        with pytest.raises((RuntimeError, AssertionError, ValueError, TypeError)):
            wrap(twins(group)[0])


@on_ranks(2, both_backends=False)
def test_a_token_travels_once_to_a_rank_that_has_both_its_experts(group):
    experts, (rank, _) = twins(group)[0].experts, place(group)
    ids = torch.tensor([[3, 4]] if rank == 0 else [[0, 1]], device=DEVICE)
    with Traffic(group) as traffic, torch.no_grad():
        experts(randn(1, 8), ids, randn(1, 2))
    assert [sent for name, sent in traffic.calls if name == "all_to_all"] == [32, 16, 8, 32]


@on_ranks(full(3), both_backends=False)
def test_a_checkpoint_loads_in_one_process(group, tmp_path):
    ours, plain = twins(group)
    dcp.save(ours.state_dict(), checkpoint_id=tmp_path, process_group=group)
    dist.barrier(group)
    state = {name: torch.zeros_like(value) for name, value in plain.state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_same(state, dict(plain.state_dict()))
