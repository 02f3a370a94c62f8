"""A sharded optimizer's collectives: one order on every rank, each gradient once, and early where that is safe."""

import copy

import pytest
import torch
import torch.distributed as dist
from rank_support import Traffic, mesh_of, on_ranks, place, summed
from support import DEVICE, randn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchweld import nn, optim
from torchweld.distributed import HaloExchange, ShardedAdamW, ShardedEmbeddingTables, ShardedLAMB

OPTIONS = {"lr": 0.01, "eps": 1e-3, "max_grad_norm": 0.5}


class SumInBackward(torch.autograd.Function):
    """As a tensor-parallel layer's input: it communicates, but only in backward."""

    @staticmethod
    def forward(ctx, input, group):
        ctx.group = group
        return input.clone()

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group), None


def sum_in_a_hook(hidden, group):
    hidden.register_hook(lambda grad: summed(grad, group))
    return hidden


def communicating_layer(kind, group):
    norm = nn.SyncBatchNorm(4, affine=False, process_group=group, device=DEVICE)
    tables = ShardedEmbeddingTables([3, 5], 4, process_group=group, device=DEVICE)
    ids = torch.zeros(3, 2, dtype=torch.int64, device=DEVICE)
    return {
        "sync batch norm": norm,
        "in a checkpoint": lambda hidden: checkpoint(norm, hidden, use_reentrant=True),
        "custom function": lambda hidden: SumInBackward.apply(hidden, group),
        "tensor hook": lambda hidden: sum_in_a_hook(hidden, group),
        "tables": lambda hidden: hidden + tables(ids).sum(1),
        "halo": lambda hidden: HaloExchange(group, "all_gather")(hidden, 1, 0)[:3],
        "torch's": torch.nn.SyncBatchNorm(4, affine=False, process_group=group, device=DEVICE),
    }[kind]


def linears(count):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4, device=DEVICE) for _ in range(count)))


def sharded(params, group, kind=ShardedAdamW, **options):
    return kind(params, mesh=mesh_of(group), bucket_cap_mb=1e-6, **OPTIONS, **options)


def step_on_mean_gradients(model, optimizer, group):
    """What DDP and a plain optimizer do."""
    for param in model.parameters():
        used = summed(torch.tensor(float(param.grad is not None), device=DEVICE), group)
        total = summed(torch.zeros_like(param) if param.grad is None else param.grad, group)
        param.grad = total / place(group)[1] if used else None
    optimizer.step(), optimizer.zero_grad()


def assert_one_order(traffic, group):
    everyones = [None] * place(group)[1]
    dist.all_gather_object(everyones, [call for call in traffic.calls if call[0] != "all_to_all"], group)
    assert everyones == everyones[:1] * len(everyones)


KINDS = ["sync batch norm", "in a checkpoint", "custom function", "tensor hook", "tables", "halo"]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("torch's", marks=pytest.mark.gpu)])
@on_ranks(2, both_backends=False)
def test_a_head_that_one_rank_uses_above_a_layer_that_communicates(group, kind):
    rank, layer, ours, plain = place(group)[0], communicating_layer(kind, group), linears(2), linears(2)
    optimizer = sharded(ours.parameters(), group, **{"overlap": False} if kind == "tensor hook" else {})
    oracle = optim.AdamW(plain.parameters(), **OPTIONS)

    def backward(model, uses_head):
        hidden = layer(model[0](input))
        (model[1](hidden) if uses_head else hidden).sin().sum().backward()

    for users in ([0], [1], [], [0, 1], [0]):
        input = randn(2, 3, 4)[rank]
        with Traffic(group) as traffic:
            backward(ours, rank in users)
            optimizer.step()
        assert_one_order(traffic, group)
        backward(plain, rank in users)
        step_on_mean_gradients(plain, oracle, group)
    assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(2, both_backends=False)
def test_a_norm_that_starts_to_communicate_later(group):
    model, norm = linears(2), communicating_layer("sync batch norm", group)
    optimizer = sharded(model.parameters(), group)
    for training in (False, False, False, True, True):
        with Traffic(group) as traffic:
            hidden = norm.train(training)(model[0](randn(3, 4)))
            (model[1](hidden) if place(group)[0] else hidden).sin().sum().backward()
            optimizer.step()
        assert_one_order(traffic, group)


@on_ranks(2, both_backends=False)
def test_two_optimizers_in_one_backward(group):
    rank, ours, plain, input = place(group)[0], linears(3), linears(3), randn(3, 4)
    parts = [lambda model: model[0].parameters(), lambda model: model[1:].parameters()]
    optimizers = [sharded(part(ours), group, ShardedLAMB) for part in parts]
    with Traffic(group) as traffic:
        ours[: 2 + rank](input).sin().sum().backward()
        optimizers[0].step(), optimizers[1].step()
    assert_one_order(traffic, group)
    plain[: 2 + rank](input).sin().sum().backward()
    for layers, part in zip((plain[0], plain[1:]), parts, strict=True):
        step_on_mean_gradients(layers, optim.LAMB(part(plain), **OPTIONS), group)
    assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(2, both_backends=False)
def test_a_head_that_is_unfrozen_and_that_one_rank_uses(group):
    ours, plain, input = linears(2), linears(2), randn(3, 4)
    ours[1].requires_grad_(False)
    optimizer = sharded(ours.parameters(), group)
    ours[1].requires_grad_(True)
    for model in (ours, plain):
        model[: 1 + place(group)[0]](input).sin().sum().backward()
    optimizer.step()
    step_on_mean_gradients(plain, optim.AdamW(plain.parameters(), **OPTIONS), group)
    assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("form", ["each layer", "under a head", "nested", "shared on one rank"])
@on_ranks(2, both_backends=False)
def test_reentrant_checkpoints_send_each_gradient_once(group, form):
    ours, plain, input = linears(4), linears(4), randn(3, 4, grad=True)
    optimizer, oracle = sharded(ours.parameters(), group), optim.AdamW(plain.parameters(), **OPTIONS)

    def through(layers, hidden):
        for layer in layers:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        return hidden

    forward = {
        "each layer": lambda model: through(model, input),
        "under a head": lambda model: model[3](through(model[:3], input)),
        "nested": lambda model: through([lambda x: through(model[:2], x), lambda x: through(model[2:], x)], input),
        "shared on one rank": lambda model: model[3](through([model[2]] * place(group)[0] + list(model[:3]), input)),
    }[form]
    for _ in range(2):
        with Traffic(group) as traffic:
            forward(ours).sin().sum().backward()
            assert all(param.grad is None for param in ours.parameters())
            optimizer.step()
        assert traffic.names.count("reduce_scatter") == 8
        forward(plain).sin().sum().backward()
        step_on_mean_gradients(plain, oracle, group)
    assert_close(ours.state_dict(), plain.state_dict())


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, values: 2 * values)


@on_ranks(2, both_backends=False)
def test_buckets_go_during_backward_once_a_custom_function_is_known_to_be_local(group):
    model, early = linears(2), []
    optimizer = sharded(model.parameters(), group)
    for _ in range(4):
        hidden = Doubled.apply(model[0](randn(3, 4)))
        loss = SumInBackward.apply(model[1](hidden), group).sum()  # It is over before the first gradient.
        summed(loss, group)
        with Traffic(group) as traffic:
            hidden.register_hook(lambda _, traffic=traffic: early.append(traffic.names.count("reduce_scatter")))
            loss.backward()
        optimizer.step()
    assert early == [0, 0, 2, 2]


@on_ranks(2, both_backends=False)
def test_backward_after_one_that_raised(group):
    ours, plain, input = linears(2), linears(2), randn(3, 4)
    optimizer = sharded(ours.parameters(), group)
    hidden = ours[0](input)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (0 * ours[1](hidden)).sum().backward()
    for model in (ours, plain):
        model(input).sin().sum().backward()
    assert all(param.grad is None for param in ours.parameters())
    optimizer.step(), optim.AdamW(plain.parameters(), **OPTIONS).step()
    assert_close(ours.state_dict(), plain.state_dict())


@on_ranks(2, both_backends=False)
def test_a_model_that_is_cast_after_the_optimizer_is_made(group):
    ours, input = linears(2), randn(3, 4, dtype=torch.bfloat16)
    optimizer = sharded(ours.parameters(), group, precision="master")
    plain = copy.deepcopy(ours.bfloat16())
    for model in (ours, plain):
        model(input).sum().backward()
    optimizer.step(), optim.AdamW(plain.parameters(), **OPTIONS, precision="master").step()
    assert_close(ours.state_dict(), plain.state_dict())
    ours(input).sum().backward()
    ours.float()
    with pytest.raises(RuntimeError, match="cast between backward and the step"):
        optimizer.step()


@on_ranks(2, both_backends=False)
def test_parameters_that_differ_between_ranks_are_refused(group):
    tables = ShardedEmbeddingTables([3, 3], 4, process_group=group, device=DEVICE)
    with pytest.raises(ValueError, match="ShardedEmbeddingTables"):
        sharded(tables.parameters(), group)
    with pytest.raises(ValueError, match="same shapes"):
        sharded([randn(*[(2, 3), (3, 2)][place(group)[0]], grad=True)], group)
