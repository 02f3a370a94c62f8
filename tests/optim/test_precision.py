"""16-bit parameters: master weights, remainders and stochastic rounding."""

import math

import pytest
import torch
from optimizer_support import OPTIMIZERS, assert_follows, copies, parameters, snapshot, train
from support import DEVICE, assert_same

from torchweld import optim

# LARC rounds the gradients that it rewrites, so it cannot match fp32 exactly.
RULES = {name: make for name, make in OPTIMIZERS.items() if name != "LARC"}


def master_of(param, state):
    if "master" in state:
        return state["master"]
    return (param.detach().float().view(torch.int32) + state["remainder"]).view(torch.float32)


@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float16, "master"), (torch.bfloat16, "master"), (torch.bfloat16, "remainder")]
)
@pytest.mark.combinations
def test_masters_follow_the_fp32_run(make, dtype, precision, backend):
    params = parameters(dtype=dtype)
    expected = train(make(copies(params, torch.float32)), 3)
    optimizer = make(params, precision=precision)
    masters = [master_of(param, optimizer.state[param]) for param in train(optimizer, 3)]
    assert_follows(masters, expected, 3e-7)
    for param, master in zip(params, masters, strict=True):
        assert ((param - master).abs() <= (master.to(dtype) - master).abs()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20])
def test_stochastic_rounding_is_unbiased_where_nearest_stalls(dtype, start, backend):
    info = torch.finfo(dtype)
    gap = max(2.0 ** math.floor(math.log2(abs(start))), info.smallest_normal) * info.eps
    for precision, share in ((None, 0.0), ("stochastic", 0.25)):
        param = torch.nn.Parameter(torch.full((20_000,), start, dtype=dtype, device=DEVICE))
        param.grad = torch.full_like(param, -math.copysign(1, start))
        optim.SGD([param], lr=gap / 4, precision=precision).step()
        moved = (param.detach().double() - start).abs() / gap
        assert set(moved.unique().tolist()) <= {0.0, 1.0}
        assert moved.mean().item() == pytest.approx(share, abs=0.012)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_kernels_and_reference_round_with_the_same_noise(dtype, monkeypatch):
    runs = []
    for backend in ("triton", "torch"):
        monkeypatch.setenv("TORCHWELD_BACKEND", backend)
        # Powers of two make the fp32 arithmetic exact, fused or not.
        optimizer = optim.SGD(parameters(dtype=dtype), 2.0**-7, 0.5, precision="stochastic", state_dtype=torch.bfloat16)
        train(optimizer, 3)
        runs.append(snapshot(optimizer))
    assert_same(*runs)


def test_a_bf16_second_moment_decays(backend):
    (param,) = parameters([(4096,)])
    optimizer = optim.Adam([param], betas=(0.9, 0.999), state_dtype=torch.bfloat16)
    train(optimizer, 1)
    start = optimizer.state[param]["exp_avg_sq"].float().clone()
    train(optimizer, 20, scale=0.0)
    moment = optimizer.state[param]["exp_avg_sq"]
    assert moment.dtype == torch.bfloat16
    assert (moment.float().sum() / start.sum()).item() == pytest.approx(0.999**20, abs=2e-3)


@pytest.mark.parametrize("precision", ["master", "remainder"])
def test_a_weight_edited_from_outside_wins_over_its_master(precision, backend):
    (param,) = parameters([(600,)], torch.bfloat16)
    optimizer = optim.SGD([param], lr=0.01, precision=precision)
    train(optimizer, 1)
    with torch.no_grad():
        param[:300], param[300:] = 0.0, 5.0
    train(optimizer, 1, scale=0.0)
    assert param.tolist() == [0.0] * 300 + [5.0] * 300


@pytest.mark.parametrize("precision", ["master", "remainder", "stochastic"])
def test_infinity_and_nan_survive_rounding(precision, backend):
    (param,) = parameters([(3,)], torch.bfloat16)
    param.grad = torch.tensor([math.inf, -math.inf, math.nan], dtype=torch.bfloat16, device=DEVICE)
    optim.SGD([param], lr=0.5, precision=precision).step()
    assert_same(param.detach(), -param.grad)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.bfloat16, {}, 6),
        (torch.float16, {}, 10),
        (torch.bfloat16, {"precision": "master"}, 14),
        (torch.bfloat16, {"precision": "remainder"}, 12),
        (torch.bfloat16, {"precision": "remainder", "state_dtype": torch.bfloat16}, 8),
        (torch.bfloat16, {"precision": "stochastic"}, 6),
        (torch.float32, {"precision": "master"}, 12),
    ],
)
def test_bytes_per_parameter_of_adamw(dtype, options, expected):
    optimizer = optim.AdamW(parameters([(10,)], dtype), **options)
    (param,) = train(optimizer, 1)
    assert param.itemsize + sum(value.itemsize for value in optimizer.state[param].values() if value.dim()) == expected


def test_remainders_refuse_fp16():
    with pytest.raises(ValueError, match="needs bfloat16"):
        train(optim.AdamW(parameters(dtype=torch.float16), precision="remainder"), 1)
