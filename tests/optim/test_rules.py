"""Each update rule against an independent oracle: torch.optim, timm, or the formula in float64."""

import math

import pytest
import torch
from optimizer_support import SHAPES, assert_follows, copies, give_gradients, parameters, train

from torchweld import optim

STEPS = 8


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.5, 0.6)}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.9)}),
        ("AdamW", {"lr": 0.05, "eps": 0.01}),
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
        ("Adafactor", {"eps": (1e-7, 1e-3)}),
        (
            "Adafactor",
            {"lr": 0.5, "weight_decay": 0.1, "d": 1.1, "beta2_decay": -0.5, "eps": (0.3, 2.0), "maximize": True},
        ),
    ],
)
def test_follows_torch(name, options, backend, poison):
    params = parameters()
    expected = train(getattr(torch.optim, name)(copies(params, torch.float64), **options), STEPS)
    assert_follows(train(getattr(optim, name)(params, **options), STEPS), expected, 4e-6)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad", "Adafactor"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_wide_and_complex_parameters_equal_torch(name, dtype):
    if name == "Adafactor" and dtype.is_complex:
        with pytest.raises(TypeError, match="complex"):
            train(optim.Adafactor(parameters(dtype=dtype)), 1)
        return
    ours, theirs = (
        train(getattr(module, name)(parameters(dtype=dtype), lr=0.01), STEPS) for module in (optim, torch.optim)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("always_adapt", [False, True])
@pytest.mark.parametrize("weight_decay", [0.0, 0.05])
@pytest.mark.combinations
def test_lamb_follows_timm(weight_decay, always_adapt, backend):
    lamb = pytest.importorskip("timm.optim.lamb")
    options = {"lr": 0.02, "weight_decay": weight_decay, "always_adapt": always_adapt, "max_grad_norm": 1.0}
    params = parameters()
    expected = train(lamb.Lamb(copies(params, torch.float64), **options), STEPS)
    assert_follows(train(optim.LAMB(params, **options), STEPS), expected)


def test_novograd_follows_timm(backend):
    novograd = pytest.importorskip("timm.optim.nvnovograd")
    options = {"lr": 0.02, "betas": (0.95, 0.98), "weight_decay": 0.1, "grad_averaging": False}
    params = parameters()
    expected = train(novograd.NvNovoGrad(copies(params, torch.float64), **options), STEPS)
    ours = optim.NovoGrad(params, **options, decoupled_weight_decay=False, bias_correction=False)
    assert_follows(train(ours, STEPS), expected)


def by_formula(step_one, shapes=SHAPES):
    """Runs `step_one(p, g, state, t)`, which returns the new weight, on each tensor in float64."""
    params = copies(parameters(shapes), torch.float64)
    states = [{} for _ in params]
    for seed in range(STEPS):
        give_gradients(params, seed)
        for param, state in zip(params, states, strict=True):
            param.data = step_one(param.data, param.grad, state, seed + 1)
    return params


def test_adam_with_sigma_clipping_saturation_and_a_corrected_step(backend):
    def step_one(p, g, state, t):
        g = g.clamp(-1.5, 1.5)
        v = state["v"] = 0.99 * state.get("v", 0) + 0.01 * g * g
        m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g.clamp(-3 * v.sqrt(), 3 * v.sqrt())
        return p - 0.01 * math.sqrt(1 - 0.99**t) / (1 - 0.9**t) * m / (v.sqrt() + 1e-3)

    ours = optim.Adam(parameters(), 0.01, (0.9, 0.99), 1e-3, bias_correction="step", clip_sigmas=3.0, saturate=1.5)
    assert_follows(train(ours, STEPS), by_formula(step_one))


def test_lamb_as_deepspeed_defines_it(backend):
    ratios = []

    def step_one(p, g, state, t):
        m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
        v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
        update = m / (v + 1e-4).sqrt()
        ratios.append((p.norm() / update.norm()).clamp(0.3, 0.35))
        return p - 0.01 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * ratios[-1] * update

    ours = optim.LAMB(
        parameters(), 0.01, eps=1e-4, weight_decay=0.0, eps_inside_sqrt=True, bias_correction="step",
        always_adapt=True, min_trust_ratio=0.3, max_trust_ratio=0.35,
    )  # fmt: skip
    params = train(ours, STEPS)
    assert_follows(params, by_formula(step_one))
    assert_follows([ours.trust_ratios()[param] for param in params], ratios[-len(params) :])


def test_lamb_with_l2_decay_and_no_averaging_or_correction(backend):
    def step_one(p, g, state, t):
        g = g + 0.1 * p
        m = state["m"] = 0.9 * state.get("m", 0) + g
        v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
        update = m / (v.sqrt() + 1e-2)
        return p - 0.01 * p.norm() / update.norm() * update

    options = {"decoupled_weight_decay": False, "grad_averaging": False, "bias_correction": False}
    assert_follows(
        train(optim.LAMB(parameters(), 0.01, eps=1e-2, weight_decay=0.1, **options), STEPS), by_formula(step_one)
    )


def test_lamb_moves_a_weight_of_zeros_with_a_ratio_of_one(backend):
    (param,) = parameters([(9,)])
    param.data.zero_()
    optimizer = optim.LAMB([param], lr=0.5)
    train(optimizer, 1)
    assert optimizer.trust_ratios()[param] == 1
    assert_follows([param], [-0.5 * param.grad / (param.grad.abs() + 1e-6)])


@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("init_zero", [False, True])
@pytest.mark.combinations
def test_novograd_as_apex_defines_it(norm_type, init_zero, backend):
    def step_one(p, g, state, t):
        size = torch.linalg.vector_norm(g, norm_type)
        n = state.get("n", 0 if init_zero else size)
        n = state["n"] = (0.9 * n**2 + 0.1 * size**2).sqrt() if norm_type == 2 else 0.9 * n + 0.1 * size
        m = state["m"] = 0.8 * state.get("m", 0) + 0.2 * g
        return p - 0.05 * (m / (1 - 0.8**t) / (n / math.sqrt(1 - 0.9**t) + 1e-8) + 0.1 * p)

    ours = optim.NovoGrad(parameters(), 0.05, (0.8, 0.9), weight_decay=0.1, norm_type=norm_type, init_zero=init_zero)
    assert_follows(train(ours, STEPS), by_formula(step_one))


def test_sgd_with_decay_after_momentum(backend):
    def step_one(p, g, state, t):
        velocity = state["velocity"] = 0.9 * state.get("velocity", 0) + g
        return p - 0.02 * (velocity + 0.3 * p)

    ours = optim.SGD(parameters(), 0.02, 0.9, weight_decay=0.3, decoupled_weight_decay=True)
    assert_follows(train(ours, STEPS), by_formula(step_one))


def test_adagrad_with_decoupled_decay(backend):
    def step_one(p, g, state, t):
        squares = state["squares"] = state.get("squares", 0) + g * g
        return p - 0.05 * (g / (squares.sqrt() + 1e-10) + 0.3 * p)

    ours = optim.Adagrad(parameters(), 0.05, weight_decay=0.3, decoupled_weight_decay=True)
    assert_follows(train(ours, STEPS), by_formula(step_one))


def test_adafactor_with_a_fixed_beta_and_an_absolute_step(backend):
    def step_one(p, g, state, t):
        decay = 0.9 * (1 - 0.9 ** (t - 1)) / (1 - 0.9**t)
        rows = state["rows"] = decay * state.get("rows", 0) + (1 - decay) * g.square().mean(1, keepdim=True)
        columns = state["columns"] = decay * state.get("columns", 0) + (1 - decay) * g.square().mean(0, keepdim=True)
        update = g / (rows * columns / rows.mean()).sqrt()
        return p - 0.03 * update / max(1, update.square().mean().sqrt())

    shapes = [(140, 37), (7, 600)]
    ours = optim.Adafactor(parameters(shapes), 0.03, beta2=0.9, relative_step=False)
    assert_follows(train(ours, STEPS), by_formula(step_one, shapes))


@pytest.mark.parametrize("inner", [optim.SGD, torch.optim.SGD])
@pytest.mark.parametrize(("clip", "maximize"), [(True, False), (False, True)])
@pytest.mark.combinations
def test_larc(inner, clip, maximize, backend):
    def step_one(p, g, state, t):
        g = -g if maximize else g
        rate = 0.09 * p.norm() / (g.norm() + 0.1 * p.norm() + 1e-8)
        g = (g + 0.1 * p) * (min(rate / 0.08, 1) if clip else rate)
        velocity = state["velocity"] = 0.9 * state.get("velocity", 0) + g
        return p - 0.08 * velocity

    ours = optim.LARC(inner(parameters(), 0.08, 0.9, weight_decay=0.1, maximize=maximize), 0.09, clip)
    assert_follows(train(ours, STEPS), by_formula(step_one), 4e-6)
    assert ours.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_sparse_gradients_equal_torch(name, backend):
    tables = [torch.nn.Embedding.from_pretrained(parameters([(9, 4)])[0], False, sparse=True) for _ in range(2)]
    for table, module in zip(tables, (optim, torch.optim), strict=True):
        optimizer = getattr(module, name)(table.parameters(), lr=0.1)
        for rows in ([1, 1, 5], [5, 8]):
            optimizer.zero_grad()
            table(torch.tensor(rows, device=table.weight.device)).square().sum().backward()
            optimizer.step()
    assert_follows([tables[0].weight], [tables[1].weight])


def test_zero_nonfinite_reads_bad_elements_as_zero(backend):
    ours, expected = parameters(), parameters()
    for params, bad in ((ours, [math.inf, -math.inf, math.nan]), (expected, [0.0] * 3)):
        give_gradients(params, 0)
        params[0].grad[0, :3] = torch.tensor(bad)
        optim.AdamW(params, zero_nonfinite=params is ours, max_grad_norm=1.0).step()
    assert_follows(ours, expected)
    assert not torch.equal(ours[0], parameters()[0])


@pytest.mark.parametrize("shapes", [[(70, 136), (2, 65, 130), (3, 8)], [(40, 2, 3, 3), (5, 9)]], ids=["tiles", "lines"])
def test_adafactor_sums_rows_and_columns_of_any_matrices(shapes, poison):
    ours, theirs = (kind.Adafactor(parameters(shapes)) for kind in (optim, torch.optim))
    assert_follows(train(ours, 1), train(theirs, 1))
    torch.testing.assert_close(list(ours.state.values()), list(theirs.state.values()), check_device=False)
