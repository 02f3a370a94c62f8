"""What every optimizer promises, whatever its rule."""

import copy
import math

import pytest
import torch
from optimizer_support import (
    SHAPES,
    assert_follows,
    copies,
    every_optimizer,
    give_gradients,
    parameters,
    snapshot,
    train,
)
from support import DEVICE, assert_same

from torchweld import optim


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_empty_parameters_and_groups_leave_the_others_as_usual(make, backend):
    params = parameters()
    groups = [
        {"params": []},
        {"params": [*parameters([(0,)]), *params, *parameters([(3, 0)])]},
        {"params": parameters([(0, 2)])},
    ]
    train(make(groups, max_grad_norm=1.0), 2)
    assert_follows(params, train(make(parameters(), max_grad_norm=1.0), 2))


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_groups_have_their_own_settings_also_when_added_later(make):
    first, second, third = parameters(SHAPES[1:])
    optimizer = make([{"params": [first], "lr": 0.03}, {"params": [second], "weight_decay": 0.0}])
    alone = [make(copies([first]), lr=0.03), make(copies([second]), weight_decay=0.0), make(copies([third]), lr=0.2)]
    for seed in range(3):
        if seed == 1:
            optimizer.add_param_group({"params": third, "lr": 0.2})
        params = train(optimizer, 1, seed)
        for param, single in zip(params, alone, strict=False):
            give_gradients(params, seed)
            single.param_groups[0]["params"][0].grad = param.grad
            single.step()
    assert_follows([first, second, third], [single.param_groups[0]["params"][0] for single in alone])


def test_a_parameter_without_a_gradient_keeps_its_own_count(backend):
    twins = parameters(), parameters()
    for params, module in zip(twins, (optim, torch.optim), strict=True):
        optimizer = module.AdamW(params, lr=0.01)
        for seed in range(5):
            give_gradients(params, seed)
            params[seed % 3].grad = None
            optimizer.step()
    assert_follows(*twins)


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_clipping_inside_the_step_equals_clipping_before_it(make, backend):
    ours, expected = make(parameters(), max_grad_norm=2.0), make(parameters())
    for seed, scale in enumerate([1.0, 2.0**-10, 4.0]):
        params, twins = (optimizer.param_groups[0]["params"] for optimizer in (ours, expected))
        give_gradients(twins, seed, scale)
        norm = torch.nn.utils.clip_grad_norm_(twins, 2.0)
        expected.step()
        train(ours, 1, seed, scale)
        torch.testing.assert_close(ours.grad_norm, norm)
    assert_follows(params, twins)


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_gradients_are_only_read(make, backend):
    optimizer = make(parameters(), max_grad_norm=0.1)
    params, expected = train(optimizer, 1), parameters()
    give_gradients(expected, 0)
    rewritten = isinstance(optimizer, optim.LARC)
    assert torch.equal(params[0].grad, expected[0].grad) != rewritten


@every_optimizer
@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.combinations
def test_a_norm_that_is_not_finite_skips_the_step(make, bad, backend):
    optimizer = make(parameters(), max_grad_norm=1.0)
    params = train(optimizer, 1)
    before = snapshot(optimizer)
    params[2].grad[3] = bad
    optimizer.step()
    assert_same(snapshot(optimizer), before)


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_fp32_parameters_take_16_bit_gradients_among_mixed_dtypes(make, backend):
    params, expected = parameters(), parameters()
    params[1].data, expected[1].data = params[1].data.double(), expected[1].data.double()
    optimizer = make(params, max_grad_norm=100.0)
    for seed in range(2):
        give_gradients(params, seed)
        for param, dtype in ((params[0], torch.bfloat16), (params[2], torch.float16)):
            param.grad_dtype = None
            param.grad = param.grad.to(dtype)
        optimizer.step()
    # LARC rounds what it writes to the gradients' dtype.
    tolerance = 2e-3 if isinstance(optimizer, optim.LARC) else 2e-6
    assert_follows(params, train(make(expected, max_grad_norm=100.0), 2), tolerance)


@every_optimizer
@pytest.mark.sampled(one_in=2)
def test_any_layout(make, backend, poison):
    shapes = [(4, 6, 3, 3), (30, 20), (9000,), (8, 5), (6, 7)]
    params = parameters(shapes)
    params[0].data = params[0].data.to(memory_format=torch.channels_last)
    params[1].data = params[1].data.t().contiguous().t()
    params[2].data = torch.zeros(9003, device=DEVICE)[1:-2].copy_(params[2])
    buffer = torch.zeros(8, 10, device=DEVICE)
    params[3].data = buffer[:, ::2].copy_(params[3].data)
    optimizer = make(params)
    for seed in range(3):
        give_gradients(params, seed)
        if seed == 1:
            params[4].grad = params[4].grad.t().contiguous().t()
        optimizer.step()
    assert_follows(params, train(make(parameters(shapes)), 3))
    assert not buffer[:, 1::2].any()


def test_follows_parameters_and_state_that_are_replaced(backend):
    twins = parameters(), parameters()
    for params, module in zip(twins, (optim, torch.optim), strict=True):
        optimizer = module.Adam(params, lr=0.01)
        train(optimizer, 1)
        params[0].data = params[0].data * 2
        train(optimizer, 1, 1)
        optimizer.state[params[1]]["exp_avg"] = torch.ones_like(params[1])
        optimizer.state[params[1]]["note"] = "not a tensor"
        train(optimizer, 1, 2)
        del optimizer.state[params[2]]
        optimizer.param_groups[0]["amsgrad"] = False
        train(optimizer, 1, 3)
    assert_follows(*twins)


def test_a_parameter_listed_twice_is_updated_once():
    params = parameters()
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD([*params, params[0]], lr=0.1)
    give_gradients(params, 0)
    optimizer.step()
    assert_follows(params, train(optim.SGD(parameters(), lr=0.1), 1))


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers_closures_and_hooks(tensor_lr, backend):
    results = []
    for module in (optim, torch.optim):
        params, events = parameters(), []
        lr = torch.tensor(0.05, device=DEVICE) if tensor_lr and module is optim else 0.05
        optimizer = module.AdamW(params, lr=lr)
        optimizer.register_step_pre_hook(lambda *_, events=events: events.append("before"))
        optimizer.register_step_post_hook(lambda *_, events=events: events.append("after"))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

        def closure(optimizer=optimizer, params=params):
            optimizer.zero_grad()
            loss = sum(param.sin().sum() for param in params)
            loss.backward()
            return loss

        for _ in range(5):
            loss = optimizer.step(closure)
            scheduler.step()
        assert events == ["before", "after"] * 5
        results.append([*params, loss / 5000])
    assert_follows(*results, 1e-5)


@every_optimizer
def test_a_step_invalidates_a_graph_that_saved_the_weight(make):
    optimizer = make(parameters())
    loss = optimizer.param_groups[0]["params"][0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_optimizer
@pytest.mark.sampled(one_in=3)
def test_a_deep_copy_goes_its_own_way(make):
    optimizer = make(parameters(), max_grad_norm=1.0)
    train(optimizer, 1)
    twin, before = copy.deepcopy(optimizer), snapshot(optimizer)
    train(twin, 1, 1)
    assert_same(snapshot(optimizer), before)
    train(optimizer, 1, 1)
    assert_same(snapshot(optimizer), snapshot(twin))


def test_steps_inside_a_compiled_function():
    params = parameters()
    optimizer = optim.AdamW(params)
    give_gradients(params, 0)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert_same(params, train(optim.AdamW(parameters()), 1))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"lr": -1}, "lr"),
        ("Adam", {"lr": math.nan}, "lr"),
        ("Adam", {"lr": torch.ones(2)}, "lr"),
        ("Adam", {"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ("Adam", {"bias_correction": "yes"}, "bias_correction"),
        ("Adam", {"differentiable": True}, "differentiable"),
        ("AdamW", {"eps": -1}, "eps"),
        ("AdamW", {"max_grad_norm": 0}, "max_grad_norm"),
        ("AdamW", {"precision": "double"}, "precision"),
        ("AdamW", {"state_dtype": torch.int32}, "state_dtype"),
        ("LAMB", {"weight_decay": -1}, "weight_decay"),
        ("LAMB", {"min_trust_ratio": 2, "max_trust_ratio": 1}, "min_trust_ratio"),
        ("SGD", {"nesterov": True}, "nesterov"),
        ("SGD", {"saturate": -1}, "saturate"),
        ("Adagrad", {"lr_decay": -1}, "lr_decay"),
        ("NovoGrad", {"norm_type": 1}, "norm_type"),
        ("Adafactor", {"d": 0.5}, "d must"),
        ("Adafactor", {"beta2_decay": 0.5}, "beta2_decay"),
    ],
)
def test_bad_hyperparameters_are_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)(parameters(), **options)
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)([{"params": parameters(), **options}])


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="weight_deacy"):
        optim.AdamW(parameters(), weight_deacy=0.1)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda groups, last: setattr(last, "grad", last.grad.to_sparse()), RuntimeError, "sparse"),
        (lambda groups, last: groups[1].update(max_grad_norm=2.0), ValueError, "max_grad_norm"),
        (lambda groups, last: setattr(last, "data", last.data[:2]), ValueError, "its gradient is"),
    ],
)
def test_a_step_that_cannot_be_taken_changes_no_weight(spoil, error, message, backend):
    params = parameters(SHAPES[:3])
    optimizer = optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, 1)
    before = snapshot(optimizer)[:2]
    spoil(optimizer.param_groups, params[2])
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_same(snapshot(optimizer)[:2], before)
