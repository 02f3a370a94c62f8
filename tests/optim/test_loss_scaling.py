"""Optimizers under torch's GradScaler and under ours."""

import math

import pytest
import torch
from optimizer_support import FEW_SHAPES, assert_follows, every_optimizer, give_gradients, parameters, snapshot, train
from support import DEVICE, assert_same

from torchweld import optim

both_scalers = pytest.mark.parametrize("scaler_type", [torch.amp.GradScaler, optim.GradScaler], ids=["torch", "ours"])


def scaled_step(scaler, optimizer, seed, overflow=False, between=lambda params: None):
    params = optimizer.param_groups[0]["params"]
    give_gradients(params, seed, scaler.scale(torch.ones((), device=DEVICE)).item())
    if overflow:
        params[0].grad[-1, -1] = math.inf
    between(params)
    scaler.step(optimizer)
    scaler.update()


@every_optimizer
@both_scalers
@pytest.mark.parametrize("max_grad_norm", [None, 3.0])
@pytest.mark.combinations
def test_overflows_change_nothing_and_other_steps_are_unscaled(make, scaler_type, max_grad_norm):
    optimizer, twin = (make(parameters(FEW_SHAPES), max_grad_norm=max_grad_norm) for _ in range(2))
    scaler = scaler_type(DEVICE.type, init_scale=1024.0)
    scaled_step(scaler, optimizer, 9, overflow=True)
    for (weight, state), start in zip(snapshot(optimizer), parameters(FEW_SHAPES), strict=True):
        assert torch.equal(weight, start)
        assert not any(value.any() for value in state.values())
    scaled_step(scaler, optimizer, 0)
    before = snapshot(optimizer)
    scaled_step(scaler, optimizer, 9, overflow=True)
    assert_same(snapshot(optimizer), before)
    scaled_step(scaler, optimizer, 1)
    assert scaler.get_scale() == 256.0
    assert_follows(optimizer.param_groups[0]["params"], train(twin, 2))


@both_scalers
def test_unscale_then_clip_then_step_unscales_once(scaler_type, backend):
    optimizer, scaler = optim.SGD(parameters(), lr=0.1), scaler_type(DEVICE.type, init_scale=64.0)

    def clip(params):
        scaler.unscale_(optimizer)
        optim.clip_grad_norm_(params, 5.0)

    scaled_step(scaler, optimizer, 0, between=clip)
    assert_follows(optimizer.param_groups[0]["params"], train(optim.SGD(parameters(), lr=0.1, max_grad_norm=5.0), 1))


@pytest.mark.parametrize("optimizer_type", [optim.SGD, torch.optim.SGD])
def test_hysteresis_lowers_the_scale_only_after_overflows_in_a_row(optimizer_type):
    optimizer = optimizer_type(parameters([(2, 2)]))
    scaler, scales = optim.GradScaler(DEVICE.type, 64.0, growth_interval=2, hysteresis=2), []
    for seed, overflow in enumerate([True, False, True, True, True, False, False]):
        scaled_step(scaler, optimizer, seed, overflow)
        scales.append(scaler.get_scale())
        saved, scaler = scaler.state_dict(), optim.GradScaler(DEVICE.type)
        scaler.load_state_dict(saved)
    assert scales == [64, 64, 64, 32, 16, 16, 32]


def test_larc_around_an_optimizer_that_cannot_skip_by_itself():
    optimizer, scaler = optim.LARC(torch.optim.SGD(parameters(), lr=0.1)), optim.GradScaler(DEVICE.type, 64.0)
    scaled_step(scaler, optimizer, 9, overflow=True)
    scaled_step(scaler, optimizer, 0)
    assert_follows(optimizer.param_groups[0]["params"], train(optim.LARC(optim.SGD(parameters(), lr=0.1)), 1))


def test_a_disabled_scaler_just_steps():
    optimizer, scaler = optim.SGD(parameters(), lr=0.1), optim.GradScaler(DEVICE.type, enabled=False, hysteresis=3)
    scaled_step(scaler, optimizer, 0)
    assert scaler.state_dict() == {}
    assert_same(optimizer.param_groups[0]["params"], train(optim.SGD(parameters(), lr=0.1), 1))


def test_bad_hysteresis_is_refused():
    with pytest.raises(ValueError, match="hysteresis"):
        optim.GradScaler(DEVICE.type, hysteresis=0)
