"""The optimizers of embedding tables, from a sparse gradient and inside backward."""

import copy
import io

import pytest
import torch
from support import DEVICE, HALF, assert_same, capture, no_sync

from torchweld import nn, optim


class PlainRowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, eps, initial_accumulator_value):
        super().__init__(params, {"lr": lr})
        self.eps, self.sum = eps, initial_accumulator_value

    @torch.no_grad()
    def step(self):
        (param,), lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        grad = param.grad.to_dense()
        self.sum = self.sum + grad.square().mean(1, keepdim=True)
        param -= lr * grad / (self.sum.sqrt() + self.eps)


RULES = {
    "sgd": (optim.SparseSGD, torch.optim.SGD, {"maximize": True}),
    "adagrad": (optim.RowwiseAdagrad, PlainRowwiseAdagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}),
    "adam": (optim.SparseAdam, torch.optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 1e-3}),
}
every_rule = pytest.mark.parametrize(("ours", "theirs", "options"), RULES.values(), ids=RULES)


def new_tables(width=12, **options):
    return nn.EmbeddingTables([4, 40], width, sparse=True, device=DEVICE, **options)


def ids_of(step):
    place = torch.arange(20, device=DEVICE)
    return torch.stack([place % 4 * (place > 17), (place * (step + 2)) % 23], 1)


def loss_of(out):
    return (out.float() + torch.arange(out.numel(), device=DEVICE).view(out.shape)).sin().sum()


@every_rule
@pytest.mark.parametrize("in_backward", [False, True])
def test_steps_under_a_schedule_follow_the_oracle(ours, theirs, options, in_backward, backend):
    tables = new_tables(300 if ours is optim.RowwiseAdagrad else 12)
    plain = torch.nn.Embedding.from_pretrained(tables.weight.detach().double(), False, sparse=True)
    optimizers = (
        ours(tables.parameters(), 0.1, **options, in_backward=in_backward),
        theirs(plain.parameters(), 0.1, **options),
    )
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for step in range(3):
        for _ in range(1 if in_backward else 2):  # Sparse gradients accumulate.
            loss_of(tables(ids_of(step))).backward()
            loss_of(plain(ids_of(step) + tables.starts[:-1])).backward()
        assert (tables.weight.grad is None) == in_backward
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    torch.testing.assert_close(tables.weight, plain.weight.float(), rtol=1e-4, atol=1e-4)


@every_rule
def test_a_resumed_run_equals_an_unbroken_one(ours, theirs, options):
    models, file = [new_tables(dtype=HALF) for _ in range(2)], io.BytesIO()
    first, second = (
        ours(model.parameters(), 0.1, **options, in_backward=True, precision="stochastic") for model in models
    )
    loss_of(models[0](ids_of(0))).backward()
    torch.save([models[0].state_dict(keep_vars=True), first.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    models[1].load_state_dict(weights)
    second.load_state_dict(state)
    for model in models:
        loss_of(model(ids_of(1))).backward()
    assert_same((models[0].weight, first.state_dict()["state"]), (models[1].weight, second.state_dict()["state"]))


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, optim.GradScaler])
def test_an_overflow_changes_nothing_and_lowers_the_scale(kind, in_backward, backend):
    tables, scaler = new_tables(out_dtype=torch.float16), kind(DEVICE.type, 2.0**17, backoff_factor=2.0**-8)
    unscaled, start = copy.deepcopy(tables), tables.weight.detach().clone()
    fused = {"in_backward": True, "grad_scaler": scaler} if in_backward else {}
    optimizer, plain = (
        optim.SparseAdam(tables.parameters(), eps=1.0, **fused),
        torch.optim.SparseAdam(unscaled.parameters(), eps=1.0),
    )
    for step in range(2):
        assert_same(tables.weight, start)
        scaler.scale(loss_of(tables(ids_of(step)))).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    loss_of(unscaled(ids_of(1))).backward()
    plain.step()
    assert (scaler.get_scale(), optimizer.state[tables.weight]["step"]) == (2.0**9, 1)
    torch.testing.assert_close(tables.weight - start, unscaled.weight - start, rtol=1e-3, atol=1e-7)


def test_stochastic_rounding_keeps_updates_too_small_for_the_weights(backend):
    tables = nn.EmbeddingTables([64], 128, device=DEVICE, dtype=torch.bfloat16, out_dtype=torch.float32)
    torch.nn.init.constant_(tables.weight, 1.5)
    optim.SparseSGD(tables.parameters(), 2.0**-10, precision="stochastic", in_backward=True)
    tables(torch.arange(64, device=DEVICE)[:, None]).sum().backward()
    assert (1.5 - tables.weight.double().mean().item()) * 2**10 == pytest.approx(1, abs=0.1)
    assert len(tables.weight.unique(dim=0)) == 64


def test_per_sample_weights_get_their_gradient_from_before_the_update(backend):
    tables, scales = new_tables(), torch.ones(20, 2, device=DEVICE, requires_grad=True)
    expected = tables(ids_of(0)).sum(2).detach()
    optim.SparseSGD(tables.parameters(), 1.0, in_backward=True)
    tables(ids_of(0), None, scales).sum().backward()
    torch.testing.assert_close(scales.grad, expected)


def test_a_frozen_or_copied_table_is_not_updated():
    tables = new_tables()
    optim.SparseSGD(tables.parameters(), 1.0, in_backward=True)
    twin = copy.deepcopy(tables)
    twin(ids_of(0)).sum().backward()
    assert not tables.requires_grad_(False)(ids_of(0)).requires_grad
    assert twin.weight.grad.is_sparse
    assert_same(tables.weight, twin.weight)


@pytest.mark.kernels
def test_the_fused_update_compiles_to_one_graph():
    torch.compiler.reset()
    models = new_tables(), new_tables()
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        optim.RowwiseAdagrad(model.parameters(), 0.1, in_backward=True)
    for run in (models[0], torch.compile(models[1], fullgraph=True, backend="aot_eager")):
        for step in range(2):
            loss_of(run(ids_of(step))).backward()
    assert_same(models[0].weight, models[1].weight)


def test_a_dense_gradient_or_a_vector_is_refused():
    tables = nn.EmbeddingTables([4, 40], 8, device=DEVICE)
    tables(ids_of(0)).sum().backward()
    with pytest.raises(RuntimeError, match="sparse=True"):
        optim.SparseSGD(tables.parameters()).step()
    with pytest.raises(ValueError, match="takes tables"):
        optim.SparseSGD(torch.nn.Linear(2, 2).parameters())


@pytest.mark.gpu
def test_a_captured_update_reads_the_current_rate_and_never_syncs():
    tables, ids = new_tables(), ids_of(0)
    optimizer = optim.SparseSGD(tables.parameters(), 0.0, in_backward=True)
    graph, _ = capture(lambda: tables(ids).sum().backward())
    expected = tables.weight.detach().index_add(
        0, (ids + tables.starts[:-1]).flatten(), tables.weight.new_ones(40, 12), alpha=-1
    )
    optimizer.param_groups[0]["lr"] = 0.5
    graph.replay()
    with no_sync():
        tables(ids).sum().backward()
    torch.testing.assert_close(tables.weight, expected)
