"""`state_dtype=torch.int8`: what 8-bit moments keep, and how they are saved."""

import copy
import functools

import pytest
import torch
from optimizer_support import FEW_SHAPES, copies, give_gradients, parameters, snapshot, through_a_file, train
from support import DEVICE, assert_same, channels_last

from torchweld import optim
from torchweld._engine.quantization import dequantize, quantize

MATRICES = [(50, 100), (2, 3, 5)]
MAKERS = {
    "Adam": functools.partial(optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.01),
    "LAMB": functools.partial(optim.LAMB, lr=0.01),
    "SGD": functools.partial(optim.SGD, lr=0.01, momentum=0.9),
    "Muon": functools.partial(optim.Muon, lr=0.01),
}
every_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
EIGHT_BIT = {"state_dtype": torch.int8}


@pytest.fixture
def long_run(monkeypatch):
    """Hundreds of steps take too long in Triton's interpreter."""
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")


def moments(optimizer):
    return list(optimizer.state_dict()["state"].values())


@every_maker
def test_follows_32_bit_moments_and_the_reference(make, monkeypatch):
    start = parameters(MATRICES)
    ours = train(make(copies(start), **EIGHT_BIT), 3)
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    reference, exact = (train(make(copies(start), **options), 3) for options in (EIGHT_BIT, {}))
    for first, actual, twin, expected in zip(start, ours, reference, exact, strict=True):
        assert (actual - expected).norm() < 0.03 * (expected - first).norm()
        assert (actual - twin).norm() < 0.005 * (expected - first).norm()


@pytest.mark.kernels
def test_aligned_and_misaligned_tensors_get_the_same_codes():
    (aligned,) = parameters([(17_500,)])  # Whole blocks in two chunks, and a ragged end.
    shifted = torch.nn.Parameter(torch.zeros(len(aligned) + 1, device=DEVICE)[1:].copy_(aligned.detach()))
    runs = [optim.SGD([param], momentum=0.5, **EIGHT_BIT) for param in (aligned, shifted)]
    for optimizer in runs:
        train(optimizer, 2)
    torch.testing.assert_close(*map(snapshot, runs))


def test_six_bytes_a_parameter():
    optimizer = optim.AdamW(parameters([(64, 64)], torch.bfloat16), precision="remainder", **EIGHT_BIT)
    (param,) = train(optimizer, 1)
    kept = [param, *(value for value in optimizer.state[param].values() if value.dim())]
    assert sum(tensor.nbytes for tensor in kept) == 6.125 * param.numel()


@pytest.mark.parametrize("make", [optim.Adam, functools.partial(optim.LAMB, weight_decay=0.0)], ids=["Adam", "LAMB"])
def test_small_gradients_beside_a_large_one_neither_blow_up_nor_stall(make, long_run):
    sizes = torch.logspace(0, -12, 32, device=DEVICE).expand(64, 32)
    param = torch.nn.Parameter(torch.zeros(64, 32, device=DEVICE))
    optimizer = make([param], lr=1.0, eps=1e-20, **EIGHT_BIT)
    for step in range(40):
        before, param.grad = param.detach().clone(), sizes * (step < 30)
        optimizer.step()
        assert (param - before).abs().max() < 5
        if step == 29:
            torch.testing.assert_close(param.mean(0)[:9], torch.full((9,), -30.0, device=DEVICE), rtol=0.2, atol=0)


def test_a_second_moment_decays_by_less_than_a_code_at_a_time(long_run):
    (param,) = parameters([(64, 32)])
    optimizer = optim.Adam([param], **EIGHT_BIT)
    param.grad = torch.ones_like(param)
    optimizer.step()
    param.grad[:, 1:] = 0  # One value of each group holds its scale up.
    for _ in range(200):
        optimizer.step()
    squares = moments(optimizer)[0]["exp_avg_sq"].float()
    assert squares[:, 0].mean().item() == pytest.approx(1 - 0.999**201, rel=0.02)
    assert squares[:, 1:].mean().item() == pytest.approx(0.001 * 0.999**200, rel=0.05)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 1e-26, 1.0, 1e30])
def test_moments_read_out_in_bf16_give_the_same_codes_again(dtype, size):
    values = torch.randn(300, 37, device=DEVICE).mul(3).exp() * torch.randn(300, 37, device=DEVICE) * size
    like = torch.empty(37, 300, dtype=dtype, device=DEVICE).T
    codes, scales = quantize(values if dtype.is_signed else values.abs(), like, torch.tensor(5, device=DEVICE))
    assert_same(quantize(dequantize(like.copy_(codes), scales).bfloat16(), like), (codes, scales))


@every_maker
@pytest.mark.parametrize("scale", [1.0, 1e-14])
@pytest.mark.combinations
def test_a_resumed_run_equals_an_unbroken_one(make, scale):
    params = parameters([(3, 5, 2, 3), (9, 11)], torch.bfloat16)
    params[0].data = channels_last(params[0].data)
    unbroken = make(params, precision="remainder", **EIGHT_BIT)
    resumed = make(copies(train(unbroken, 2, scale=scale)), precision="remainder", **EIGHT_BIT)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_same(snapshot(resumed), snapshot(unbroken))
    runs = [unbroken, resumed, copy.deepcopy(unbroken)]
    for optimizer in runs:
        train(optimizer, 1, first=2)
    assert_same([snapshot(optimizer) for optimizer in runs[1:]], [snapshot(unbroken)] * 2)


@pytest.mark.parametrize("wide_kind", [optim.AdamW, torch.optim.AdamW], ids=["ours", "torch"])
def test_state_moves_both_ways_with_32_bit_moments(wide_kind):
    wide, narrow, back = wide_kind(parameters()), optim.AdamW(parameters(), **EIGHT_BIT), wide_kind(parameters())
    train(wide, 2)
    narrow.load_state_dict(through_a_file(wide.state_dict()))
    back.load_state_dict(through_a_file(narrow.state_dict()))
    for expected, actual in zip(moments(wide), moments(back), strict=True):
        for name in ("exp_avg", "exp_avg_sq"):
            assert (actual[name] - expected[name]).norm() < 0.01 * expected[name].norm()
    for optimizer, itemsize in ((narrow, 1), (back, 4)):
        assert optimizer.state[train(optimizer, 1)[0]]["exp_avg_sq"].itemsize == itemsize


def test_the_option_can_be_switched_during_a_run():
    switched, exact = optim.AdamW(parameters(FEW_SHAPES)), optim.AdamW(parameters(FEW_SHAPES))
    for step, dtype in enumerate([None, torch.int8, None]):
        switched.param_groups[0]["state_dtype"] = dtype
        params, _ = train(switched, 1, step), train(exact, 1, step)
        state = switched.state[params[0]]
        assert (state["exp_avg"].dtype, "exp_avg_scale" in state) == (dtype or torch.float32, dtype is not None)
    torch.testing.assert_close(moments(switched), moments(exact), rtol=0.05, atol=0.005)


def test_a_skipped_step_changes_nothing_and_a_nan_is_not_hidden(backend):
    optimizer = optim.LAMB(parameters(MATRICES), weight_decay=0.0, max_grad_norm=1.0, **EIGHT_BIT)
    params = train(optimizer, 1)
    before = snapshot(optimizer)
    give_gradients(params, 1)
    params[0].grad[0, 0] = torch.nan
    optimizer.step()
    assert_same(snapshot(optimizer), before)
    optimizer.param_groups[0]["max_grad_norm"] = None
    optimizer.step()
    assert params[0][0, 0].isnan()


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.Adafactor, optim.NovoGrad])
def test_other_optimizers_refuse_it(kind):
    with pytest.raises(ValueError, match=r"has no state_dtype=torch\.int8"):
        kind(parameters(), **EIGHT_BIT)
