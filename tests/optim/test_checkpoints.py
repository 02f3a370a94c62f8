"""State dicts: resuming, moving to and from torch.optim, and refusing what does not fit."""

import pytest
import torch
from optimizer_support import (
    FEW_SHAPES,
    SHAPES,
    assert_follows,
    copies,
    every_optimizer,
    parameters,
    snapshot,
    through_a_file,
    train,
)
from support import assert_same

from torchweld import optim

TWINS = [("Adam", {"amsgrad": True}), ("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5}), ("SGD", {})]
TWINS += [("Adagrad", {"lr_decay": 0.2}), ("Adafactor", {})]


@every_optimizer
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 1.0}),
        (torch.float16, {"precision": "master"}),
        (torch.bfloat16, {"precision": "remainder", "state_dtype": torch.bfloat16}),
        (torch.bfloat16, {"precision": "stochastic"}),
    ],
)
@pytest.mark.combinations
def test_a_resumed_run_equals_an_unbroken_one(make, dtype, options):
    unbroken = make(parameters(FEW_SHAPES, dtype), **options)
    resumed = make(copies(train(unbroken, 2)), **options)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_same(snapshot(resumed), snapshot(unbroken))
    for optimizer in (unbroken, resumed):
        train(optimizer, 2, first=2)
    assert_same(snapshot(resumed), snapshot(unbroken))


@pytest.mark.parametrize(("name", "options"), TWINS)
@pytest.mark.parametrize(("source", "destination"), [(torch.optim, optim), (optim, torch.optim)], ids=["in", "out"])
def test_state_moves_both_ways_with_torch(name, options, source, destination):
    first = getattr(source, name)(parameters(), lr=0.02, **options)
    second = getattr(destination, name)(copies(train(first, 3)))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_follows(train(second, 3, first=3), train(first, 3, first=3))


def test_an_old_torch_state_gets_defaults_and_keeps_our_options():
    theirs = torch.optim.Adam(parameters(dtype=torch.bfloat16))
    params = copies(train(theirs, 3))
    saved = through_a_file(theirs.state_dict())
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in ("lr", "betas", "params")}]
    for entry in saved["state"].values():
        entry["step"] = int(entry["step"])
    ours = optim.Adam(params, precision="master", max_grad_norm=5.0)
    ours.load_state_dict(saved)
    train(ours, 1)
    state = ours.state[params[0]]
    assert state["step"] == 4
    assert {value.device for value in state.values()} == {params[0].device}
    assert torch.equal(state["master"].bfloat16(), params[0])
    assert ours.param_groups[0]["max_grad_norm"] == 5.0


def test_loaded_state_is_a_copy_and_hooks_see_it():
    source, loaded = optim.AdamW(parameters()), optim.AdamW(parameters())
    train(source, 1)
    before, seen = snapshot(source), []
    loaded.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    loaded.register_load_state_dict_post_hook(lambda optimizer: seen.append(len(optimizer.state)))
    loaded.load_state_dict(source.state_dict())
    train(loaded, 1)
    assert seen == [len(SHAPES)] * 2
    assert_same(snapshot(source), before)


def state_of(optimizer):
    train(optimizer, 1)
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: {"weight": torch.ones(1)}, "'state' and 'param_groups'"),
        (lambda: state_of(optim.AdamW(parameters(SHAPES[:2]))), "groups of sizes"),
        (
            lambda: state_of(optim.AdamW(parameters([*SHAPES[:3], (2,)]))),
            "parameter 3: state 'exp_avg' must have shape",
        ),
        (lambda: state_of(torch.optim.SGD(parameters(), momentum=0.9)), "another optimizer's"),
        (lambda: {"state": {}, "param_groups": [{"params": [0, 1, 2, 3], "lr": -1.0}]}, "lr"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(saved, message):
    optimizer = optim.AdamW(parameters(), lr=0.25)
    train(optimizer, 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.25
