"""The optimizer classes, and their checkpoints as Apex lays them out."""

import copy
import math

import oracles
import pytest
import torch
from oracles import assert_close, saved_and_loaded, tensors, wide
from support import DEVICE, assert_same, capture, no_sync, randn

import apex
from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.parallel.LARC import LARC

pytestmark = pytest.mark.usefixtures("reference")
BETAS, EPS = (0.8, 0.95), 1e-3
ADAM_KEYS = {"bias_correction", "betas", "eps", "step"}
LAYOUTS = {
    "FusedAdam": ({"exp_avg", "exp_avg_sq"}, ADAM_KEYS),
    "FusedLAMB": ({"exp_avg", "exp_avg_sq"}, ADAM_KEYS | {"grad_averaging", "max_grad_norm"}),
    "FusedMixedPrecisionLamb": ({"exp_avg", "exp_avg_sq"}, ADAM_KEYS | {"grad_averaging", "max_grad_norm"}),
    "FusedNovoGrad": ({"exp_avg"}, ADAM_KEYS | {"grad_averaging", "norm_type", "init_zero", "exp_avg_sq"}),
    "FusedSGD": ({"momentum_buffer"}, {"momentum", "dampening", "nesterov"}),
    "FusedAdagrad": ({"sum"}, {"eps"}),
}


def parameters(dtype=torch.float32):
    return [value.requires_grad_() for value in tensors(dtype)]


def twins(params):
    return [param.detach().clone().requires_grad_() for param in params]


def step_together(*runs, steps=3):
    """Each run is parameters and their optimizer. All get the same gradients."""
    for _ in range(steps):
        grads = tensors(runs[0][0][0].dtype)
        for params, optimizer in runs:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.to(param.dtype, copy=True)
            optimizer.step()


@pytest.mark.parametrize(
    ("name", "twin", "options", "own"),
    [
        ("FusedAdam", "AdamW", {}, {}),
        ("FusedAdam", "Adam", {}, {"adam_w_mode": False, "capturable": True}),
        ("FusedSGD", "SGD", {"momentum": 0.9, "dampening": 0.3}, {}),
        ("FusedSGD", "SGD", {"momentum": 0.9, "nesterov": True}, {}),
        ("FusedAdagrad", "Adagrad", {}, {}),
    ],
)
def test_follows_torchs_twin_and_takes_over_its_state(name, twin, options, own):
    ours = parameters()
    theirs, options = twins(ours), {"lr": 0.1, "weight_decay": 0.2, **options}
    optimizer = getattr(optimizers, name)(ours[:1], **options, **own)
    optimizer.add_param_group({"params": ours[1:], "lr": 0.05})
    oracle = getattr(torch.optim, twin)([{"params": theirs[:1]}, {"params": theirs[1:], "lr": 0.05}], **options)
    step_together((ours, optimizer), (theirs, oracle))
    assert_close(ours, theirs)
    heir = getattr(optimizers, name)([{"params": ours[:1]}, {"params": ours[1:]}], lr=1.0, **own)
    heir.load_state_dict(saved_and_loaded(oracle.state_dict()))
    step_together((ours, heir), (theirs, oracle))
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_apexs_and_a_resumed_or_copied_run_equals_an_unbroken_one(name):
    params = parameters(torch.bfloat16)
    optimizer = getattr(optimizers, name)([{"params": params}, {"params": []}], lr=0.1)
    step_together((params, optimizer), steps=2)
    saved = saved_and_loaded(optimizer.state_dict())
    assert saved["state"][0].keys() == LAYOUTS[name][0]
    assert saved["param_groups"][0].keys() == LAYOUTS[name][1] | {"params", "lr", "weight_decay"}
    assert all(group.get("step", 2) == 2 for group in saved["param_groups"])
    resumed, (copied, twin) = twins(params), copy.deepcopy((params, optimizer))
    heir = getattr(optimizers, name)([{"params": resumed}, {"params": []}], lr=1.0)
    heir.load_state_dict(saved)
    step_together((params, optimizer), (resumed, heir), (copied, twin), steps=2)
    assert_same(resumed, params)
    assert_same(copied, params)


def test_a_checkpoint_of_2020_has_addresses_for_keys_and_16_bit_moments():
    params, m, v = parameters(torch.float16), tensors(torch.float16), tensors(torch.float16, positive=True)
    keys, exact = [139871, 94002], [wide(params), wide(m), wide(v)]
    state = {key: {"exp_avg": a, "exp_avg_sq": b} for key, a, b in zip(keys, m, v, strict=True)}
    group = {"lr": 0.1, "bias_correction": True, "betas": BETAS, "eps": EPS, "weight_decay": 0.2, "step": 4}
    optimizer = optimizers.FusedAdam(params)
    optimizer.load_state_dict({"state": state, "param_groups": [{**group, "params": keys}]})
    step_together((params, optimizer), steps=1)
    for param, p, a, b in zip(params, *exact, strict=True):
        oracles.adam(p, param.grad.double(), a, b, 5, 0.1, BETAS, EPS, 0.2)
        assert_close(optimizer.state[param], {"exp_avg": a, "exp_avg_sq": b})
        assert_close(param, p, 1e-3)


def test_a_state_that_does_not_fit_changes_nothing():
    params = parameters()
    optimizer = optimizers.FusedAdam(params)
    step_together((params, optimizer), steps=1)
    before, swapped = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())
    swapped["param_groups"][0].update(params=[1, 0], lr=5.0)
    with pytest.raises(ValueError, match=r"parameter 1 must be \(3, 5\)"):
        optimizer.load_state_dict(swapped)
    with pytest.raises(ValueError, match="another optimizer's"):
        optimizer.load_state_dict({**before, "state": {0: {"sum": params[0]}}})
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize("name", ["FusedLAMB", "FusedMixedPrecisionLamb"])
def test_lamb_clips_over_all_groups(name, backend):
    params = parameters()
    exact, groups = wide(params), [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0.0}]
    optimizer = getattr(optimizers, name)(groups, lr=0.1, betas=BETAS, eps=EPS, weight_decay=0.2)
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in exact]
    for step in (1, 2):
        step_together((params, optimizer), steps=1)
        norm = oracles.global_norm([param.grad for param in params])
        for param, p, state, decay in zip(params, exact, moments, (0.2, 0.0), strict=True):
            oracles.lamb(p, param.grad / norm, *state, step, 0.1, BETAS, EPS, decay)
    assert_close(params, exact)


def test_novograd_keeps_each_norm_when_gradients_come_and_go():
    params = [randn(4, grad=True), randn(3, dtype=torch.float16, grad=True), randn(5, grad=True)]
    optimizer = optimizers.FusedNovoGrad(params, 0.1, betas=BETAS, eps=EPS, weight_decay=0.2, reg_inside_moment=True)
    exact, moments, norms = wide(params), wide(map(torch.zeros_like, params)), {}
    for step, active in enumerate([(1, 2), (0, 1, 2), (0,)], 1):
        optimizer.zero_grad()
        for index in active:
            params[index].grad = torch.randn_like(params[index])
            g = params[index].grad.double()
            options = norms.get(index, g.norm()), step, 0.1, BETAS, EPS, 0.2, True
            norms[index] = oracles.novograd(exact[index], g, moments[index], *options)
        optimizer.step()
    assert_close(params[::2], exact[::2])
    assert_close(optimizer.param_groups[0]["exp_avg_sq"], [norms[1][None], torch.stack([norms[0], norms[2]])])


@pytest.mark.parametrize("unscales_first", [False, True])
@pytest.mark.parametrize("name", ["FusedAdam", "FusedMixedPrecisionLamb"])
def test_a_grad_scaler_unscales_once_and_an_overflow_is_not_counted(name, unscales_first):
    ours, options = parameters(), {"capturable": True} if name == "FusedAdam" else {}
    theirs = twins(ours)
    optimizer, plain = (getattr(optimizers, name)(params, lr=0.1, eps=1.0, **options) for params in (ours, theirs))
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=64.0)
    for factor in (math.inf, 1.0, 2.0):
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in ours) * factor).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    for factor in (1.0, 2.0):
        plain.zero_grad()
        (sum(param.square().sum() for param in theirs) * factor).backward()
        plain.step()
    assert_close(ours, theirs)
    assert optimizer.param_groups[0]["step"] == 2 and scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("name", "options"),
    [("FusedAdam", {"master_weights": True}), ("FusedMixedPrecisionLamb", {"reduced_precision_dtype": torch.float16})],
)
def test_masters_keep_small_updates_and_are_saved(name, options, backend):
    params = parameters(torch.float16)
    full = [param.detach().float().requires_grad_() for param in params]
    optimizer, plain = getattr(optimizers, name)(params, lr=1e-4, **options), getattr(optimizers, name)(full, lr=1e-4)
    step_together((params, optimizer), (full, plain), steps=1)
    heir = getattr(optimizers, name)(params, **options)
    heir.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    step_together((params, heir), (full, plain), steps=1)
    assert_close([heir.state[param]["master_param"] for param in params], full, 1e-6)
    assert_same(params, [heir.state[param]["master_param"].half() for param in params])


def test_bad_options_and_gradients_raise():
    params = parameters()
    with pytest.raises(RuntimeError, match="AMSGrad"):
        optimizers.FusedAdam(params, amsgrad=True)
    with pytest.raises(ValueError, match="betas"):
        optimizers.FusedLAMB(params, betas=(0.9, 1.0))
    with pytest.raises(ValueError, match="lr"):
        optimizers.FusedSGD(params)
    optimizer, before = optimizers.FusedSGD([{"params": [param], "lr": 0.1} for param in params]), wide(params)
    params[0].grad, params[1].grad = torch.ones_like(params[0]), torch.ones_like(params[1]).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same(wide(params), before)


def test_a_step_invalidates_a_graph_that_saved_the_weight(backend):
    param = randn(3, grad=True)
    loss, param.grad = param.square().sum(), torch.ones_like(param)
    optimizers.FusedAdam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_earlier_adam_under_its_fp16_optimizer():
    def build(params):
        inner = apex.contrib.optimizers.FusedAdam(
            params, 0.1, betas=BETAS, eps=EPS, weight_decay=0.2, max_grad_norm=1.0
        )
        return apex.contrib.optimizers.FP16_Optimizer(inner, dynamic_loss_scale=True, verbose=False)

    params = parameters(torch.float16)
    optimizer, exact = build(params), wide(params)
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in exact]
    for step, slope in enumerate([4.0, 0.5, 0.25]):  # The first overflows.
        optimizer.zero_grad()
        optimizer.backward(sum(param.float().sum() for param in params) * slope)
        optimizer.step()
        saved, optimizer = saved_and_loaded(optimizer.state_dict()), build(params)
        optimizer.load_state_dict(saved)
        for p, state in zip(exact, moments, strict=True) if step else ():
            oracles.early_adam(p, torch.full_like(p, 22**-0.5), *state, step, 0.1, BETAS, EPS, 0.2)
    assert_close(optimizer.fp32_groups[0], exact)
    assert_same(params, [master.half() for master in optimizer.fp32_groups[0]])
    assert (saved["cur_scale"], saved["cur_iter"], saved["last_overflow_iter"]) == (2**15, 3, 0)
    assert saved["optimizer_state_dict"]["state"][0]["step"] == 2


def test_the_earlier_sgd_is_handed_its_gradients():
    ours, outs = parameters(), tensors(torch.float16)
    theirs = twins(ours)
    optimizer, oracle = apex.contrib.optimizers.fused_sgd.FusedSGD(ours, 0.1, 0.9), torch.optim.SGD(theirs, 0.1, 0.9)
    for _ in range(2):
        step_together((theirs, oracle), steps=1)
        optimizer.step(grads=(8 * param.grad for param in theirs), output_params=[outs], scale=8.0)
    assert_close(ours, theirs)
    assert_same(outs, [param.half() for param in ours])


def test_larc_and_clipping():
    params = parameters()
    before, optimizer = wide(params), LARC(optimizers.FusedSGD(params, 0.1, weight_decay=0.2), clip=False)
    for param in params:
        param.grad = torch.randn_like(param)
    grads = wide(param.grad for param in params)
    norm = clip_grad_norm_(params, 1.0)
    optimizer.step()
    for param, p, g in zip(params, before, grads, strict=True):
        g = g / oracles.global_norm(grads)
        assert_close(param, p - 0.1 * 0.02 * p.norm() / (g.norm() + 0.2 * p.norm()) * (g + 0.2 * p))
    assert norm.dim() == 0 and optimizer.optim.param_groups[0]["weight_decay"] == 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_step_does_not_sync(name):
    params = parameters()
    optimizer = getattr(optimizers, name)(params, lr=0.1)
    step_together((params, optimizer), steps=1)
    before = wide(params)
    with no_sync():
        optimizer.step()
    assert not torch.equal(params[0].double(), before[0])


@pytest.mark.gpu
def test_a_captured_step_follows_the_rate():
    ours = parameters()
    theirs = twins(ours)
    optimizer, oracle = optimizers.FusedAdam(ours, 0.1, capturable=True), torch.optim.Adam(theirs, 0.1)
    step_together((ours, optimizer), (theirs, oracle), steps=1)
    graph, _ = capture(optimizer.step)
    oracle.step()
    optimizer.param_groups[0]["lr"].fill_(0.02)
    oracle.param_groups[0]["lr"] = 0.02
    graph.replay()
    oracle.step()
    assert_close(ours, theirs)


def test_the_reduced_precision_dtype_can_be_set_after_the_constructor():
    params = [randn(5, dtype=dtype, grad=True) for dtype in (torch.float16, torch.float32)]
    twins = copy.deepcopy(params)
    late = optimizers.FusedMixedPrecisionLamb(params)
    late.reduced_precision_dtype = torch.float16
    early = optimizers.FusedMixedPrecisionLamb(twins, reduced_precision_dtype=torch.float16)
    for optimizer in (late, early):
        sum(param.square().sum() for param in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()
    master, none = late.param_groups_full_precision[0]["params"]
    assert none is None and copy.deepcopy(late).reduced_precision_dtype == torch.float16
    assert_same([master, *params], [early.state[twins[0]]["master_param"], *twins])
