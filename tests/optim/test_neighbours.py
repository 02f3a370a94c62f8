"""Optimizers that share parameters, or take over from one another, leave each other alone."""

import copy
import functools

import pytest
import torch
from support import DEVICE, assert_same

from torchweld import nn, optim

IDS = torch.tensor([[1], [2]], device=DEVICE)


@pytest.fixture(autouse=True)
def _on_the_reference(monkeypatch, _fresh_state):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")


def new_model():
    return torch.nn.Sequential(nn.EmbeddingTables([4], 2, sparse=True), torch.nn.Linear(2, 1)).to(DEVICE)


def train(model, optimizer):
    model(IDS).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model[0].weight


@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_the_inner_optimizer_keeps_its_decay_after_a_step_under_larc(kind):
    weight = torch.nn.Parameter(torch.ones(1, device=DEVICE))
    weight.grad, inner = torch.zeros_like(weight), kind([weight], lr=0.1, weight_decay=0.5)
    optim.LARC(inner).step()
    inner.step()
    assert weight.item() == pytest.approx(0.95)


@pytest.mark.parametrize("dropped", ["before", "after", "in a cycle"])
@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_a_dropped_optimizer_gives_its_table_to_the_next(kind, dropped):
    model = new_model()
    twin, old = copy.deepcopy(model), optim.SparseSGD(model[0].parameters(), 9.0, in_backward=True)
    if dropped == "in a cycle":
        old.itself = old
    if dropped != "after":
        del old
    old = kind(model.parameters(), 0.1)
    assert_same(train(model, old), train(twin, kind(twin.parameters(), 0.1)))


@pytest.mark.parametrize(
    "kind", [optim.SparseAdam, torch.optim.SparseAdam, functools.partial(optim.SparseAdam, in_backward=True)]
)
def test_an_optimizer_for_the_tables_alone_takes_over_at_once(kind):
    model = new_model()
    twin, _old = copy.deepcopy(model), optim.SparseSGD(model[0].parameters(), 9.0, in_backward=True)
    assert_same(train(model, kind(model[0].parameters(), 0.1)), train(twin, kind(twin[0].parameters(), 0.1)))


def test_an_optimizer_for_the_whole_model_leaves_the_tables_to_one_in_use():
    model = new_model()
    twin, _sparse = copy.deepcopy(model), optim.SparseSGD(model[0].parameters(), 0.5, in_backward=True)
    expected = train(twin, optim.SparseSGD(twin[0].parameters(), 0.5))
    assert_same(train(model, torch.optim.AdamW(model.parameters())), expected)


@pytest.mark.parametrize("scaler_type", [torch.amp.GradScaler, optim.GradScaler])
def test_an_update_in_backward_finds_the_scaler_that_it_was_not_given(scaler_type):
    model, scaler = new_model(), scaler_type(DEVICE.type)
    twin, sparse = copy.deepcopy(model), optim.SparseSGD(model[0].parameters(), 0.5, in_backward=True)
    plain = optim.SparseSGD(twin[0].parameters(), 0.5)
    scaler.scale(model(IDS).sum() * torch.inf).backward()
    scaler.update()
    scaler.scale(model(IDS).sum()).backward()
    scaler.step(sparse)
    scaler.update()
    assert scaler.get_scale() == 2.0**15
    assert_same(model[0].weight, train(twin, plain))
    assert_same(train(model, sparse), train(twin, plain))  # With no scaler again.


def test_a_scale_that_backward_could_not_see_is_an_error():
    model, scaler = new_model(), torch.amp.GradScaler(DEVICE.type)
    sparse = optim.SparseSGD(model[0].parameters(), 0.5, in_backward=True)
    model(IDS).sum().backward(scaler.scale(torch.ones((), device=DEVICE)))
    with pytest.raises(RuntimeError, match="grad_scaler"):
        scaler.step(sparse)
