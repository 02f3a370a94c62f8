"""Experts in FP8: the kernels against their reference, both against the tensorwise recipe, and the layer."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from fp8_support import assert_as_accurate, narrow_fp8  # noqa: F401
from recorders import export
from support import DEVICE, DTYPES, HALF, assert_same, capture, full, maker, no_sync, randn, with_gradients

from torchweld import nn
from torchweld._bench.accuracy import evaluate
from torchweld._bench.tensorwise import loop_over_experts, tensorwise_linear
from torchweld._core import cards
from torchweld._core.case import map_tensors
from torchweld._ops.dense.experts import fp8_choice, tiles
from torchweld._ops.dense.experts.api import run_experts
from torchweld._ops.dense.experts.reference import Gate
from torchweld._ops.dense.fp8 import api
from torchweld._ops.dense.fp8.copies import kept_copies

pytestmark = pytest.mark.skipif(cards.card_of(DEVICE).capability != 90, reason="needs sm_90")
CLAMPED = Gate("silu", True, 1.702, 1.5, 1.0)


def inputs_of(tokens=9, width=32, inner=16, dtype=HALF, transposed=False):
    """The second of four experts gets no token, and some choices name none."""
    make = maker(dtype)
    stacks = {"first": make(4, 2 * inner, width, std=width**-0.5), "second": make(4, width, inner, std=inner**-0.5)}
    ids = torch.tensor([0, 0, 2, 3, 4], device=DEVICE)[make.integers(5, tokens, 2)]
    return {
        "input": make(tokens, width),
        **(map_tensors(lambda stack: stack.mT.contiguous().mT, stacks) if transposed else stacks),
        "experts": ids,
        "weights": make(tokens, 2, mean=0.3, std=0.1),
        "first_bias": make(4, 2 * inner, std=0.3),
        "second_bias": make(4, width, std=0.3),
    }


def in_fp8(gate=Gate(), copies=(None, None), **inputs):  # noqa: B008
    return run_experts(*inputs.values(), gate, inputs["input"].dtype, copies)


def loop(linear, input, first, second, experts, weights, first_bias, second_bias):
    return loop_over_experts(linear, input, experts, weights, [(first, first_bias), (second, second_bias)], Gate())


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("sizes", "transposed", "gate"),
    [
        ((170, 48, 16), False, Gate()),
        ((9, 32, 48), True, CLAMPED),
        full((170, 272, 144), True, Gate()),
        full((170, 144, 272), False, CLAMPED),
    ],
)
def test_kernels_round_as_the_reference_does(sizes, transposed, gate, monkeypatch, poison):
    """A last bit tips a rounding now and then. Other scales would leave them 5% apart or more."""
    if gate is CLAMPED:
        monkeypatch.setattr(tiles, "_LONGEST_FAST_SUM", 0)
    inputs, run = inputs_of(*sizes, transposed=transposed), functools.partial(in_fp8, gate)
    ours, upstream = evaluate(run, inputs)
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    for name, expected in evaluate(run, inputs, upstream)[0].items():
        assert torch.dist(ours[name].float(), expected.float()) < 0.025 * expected.float().norm(), name
    assert not ours["gradient of first"][1].any()
    assert ours["gradient of second"].stride() == inputs["second"].stride()


def ours_tensorwise_and_exact(inputs):
    inputs["second_bias"] = None  # Its exact share of the results would hide the products' errors.
    ours, upstream = evaluate(in_fp8, inputs)
    wide = map_tensors(lambda one: one.double() if one.is_floating_point() else one, inputs)
    yardstick, _ = evaluate(functools.partial(loop, tensorwise_linear), inputs, upstream)
    exact, _ = evaluate(functools.partial(loop, F.linear), wide, upstream)
    return ours, yardstick, exact


OUTLIERS = {
    "none": lambda inputs: None,
    "tokens": lambda inputs: inputs["input"].data[::4].mul_(30),
    "channel": lambda inputs: inputs["input"].data[:, 5].mul_(30),
    "expert": lambda inputs: inputs["second"].data[2].mul_(100),
}


@pytest.mark.combinations
@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_is_as_accurate_as_the_tensorwise_recipe(outlier, dtype, monkeypatch):
    """A few outliers decide the error of a small gradient, so it is taken over several draws."""
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    draws = []
    for _ in range(6):
        OUTLIERS[outlier](inputs := inputs_of(400, 128, 128, dtype))
        draws.append(ours_tensorwise_and_exact(inputs))
    pooled = [[torch.stack([one[name] for one in way]) for name in way[0]] for way in zip(*draws, strict=True)]
    assert_as_accurate(*pooled)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_wide_experts_are_as_accurate_as_the_tensorwise_recipe(transposed, poison):
    """Their long sums are too inexact to compare with the reference, since they would tip many later roundings."""
    ways = ours_tensorwise_and_exact(inputs_of(3000, 4112, 2064, transposed=transposed))
    assert_as_accurate(*(results.values() for results in ways))


@pytest.mark.gpu
def test_a_long_sum_of_like_terms_does_not_come_out_short():
    """With the tensor cores' fast sums, it would by nearly half."""
    inputs, ids = inputs_of(1), torch.zeros(1, 2, dtype=torch.long, device=DEVICE)
    many = {name: one.detach().repeat(2**15, 1) for name, one in (inputs | {"experts": ids}).items() if len(one) == 1}
    once, (upstream,) = evaluate(in_fp8, inputs | {"experts": ids})
    often, _ = evaluate(in_fp8, inputs | many, [upstream.repeat(2**15, 1) / 2**8])
    for name in ("gradient of first", "gradient of second"):
        assert torch.dist(often[name].float() / 2**7, once[name].float()) < 0.01 * once[name].float().norm()


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_routed_token_gives_zeros(backend, tokens, poison):
    inputs = inputs_of(tokens)
    inputs["experts"].fill_(4)
    assert not any(result.any() for result in evaluate(in_fp8, inputs)[0].values())


def test_no_scale_outlives_its_call(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    usual, (upstream,) = evaluate(in_fp8, inputs := inputs_of(dtype=torch.float32))
    louder, _ = evaluate(in_fp8, inputs, [upstream * 2.0**40])
    assert_same([grad / 2.0**40 for grad in [*louder.values()][1:]], [*usual.values()][1:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [6e4, full(torch.inf), full(torch.nan)])
def test_overflow_reaches_the_gradients(backend, value):
    """The first value is finite, and overflows only where the gate's gradient is stored in fp16."""
    inputs, upstream = inputs_of(dtype=torch.float16), randn(9, 32, dtype=torch.float16)
    upstream[4], inputs["experts"][4], inputs["weights"].data[4] = value, 0, 50
    results, _ = evaluate(in_fp8, inputs, [upstream])
    assert not any(results[f"gradient of {name}"].isfinite().all() for name in ("input", "first"))


@pytest.mark.kernels
@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("learning", ["input", "first", "second", "weights", "first_bias"])
def test_any_input_may_learn_alone(learning):
    expected, upstream = evaluate(in_fp8, inputs := inputs_of())
    alone = {name: one if name == learning else one.detach() for name, one in inputs.items()}
    results, _ = evaluate(in_fp8, alone, upstream)
    assert_same(results, {name: expected[name] for name in results})


@pytest.mark.kernels
@pytest.mark.parametrize("transposed", [full(False), True])
def test_kept_copies_follow_a_write(transposed):
    inputs = inputs_of(transposed=transposed)
    inputs |= {name: torch.nn.Parameter(inputs[name], requires_grad=False) for name in ("first", "second")}
    copies = [kept_copies([inputs[name]], transposed) for name in ("first", "second")]
    assert None not in copies
    in_fp8(copies=copies, **inputs)
    inputs["second"].data[2, 3] *= -20
    assert_same(evaluate(functools.partial(in_fp8, copies=copies), inputs), evaluate(in_fp8, inputs))


@pytest.mark.gpu
def test_a_replay_follows_new_routing_and_nothing_waits_for_the_gpu():
    inputs, upstream = inputs_of(300), [randn(300, 32, dtype=HALF)]
    graph, results = capture(lambda: evaluate_unseeded(inputs, upstream))
    inputs["experts"].fill_(1)
    graph.replay()
    with no_sync():
        expected = evaluate_unseeded(inputs, upstream)
    assert_same(results, expected)


def evaluate_unseeded(inputs, upstream):
    out = in_fp8(**inputs)
    return out.detach(), *torch.autograd.grad(out, [one for one in inputs.values() if one.requires_grad], upstream)


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_rows_past_2_31_elements():
    inputs, tokens = inputs_of(40, 1024, 1024), 2**20 + 4096
    inputs["experts"].fill_(3)
    expected, (upstream,) = evaluate(in_fp8, inputs)
    large = {name: inputs[name].detach() for name in ("input", "experts", "weights")} | {"upstream": upstream}
    large = {name: F.pad(one, (0, 0, tokens - 40, 0)) for name, one in large.items()}
    upstream, inputs["second_bias"] = large.pop("upstream"), None
    results, _ = evaluate(in_fp8, inputs | large | {"input": large["input"].requires_grad_()}, [upstream])
    for name in ("gradient of input", "gradient of first", "gradient of second"):
        assert_same(results[name][-40:], expected[name])


def layers(width=32, inner=16):
    layer = nn.MixtureOfExperts(width, inner, 3, 2, fp8=True, device=DEVICE)
    older = copy.deepcopy(layer)
    del older.experts.fp8
    return layer, pickle.loads(pickle.dumps(older))


@pytest.mark.usefixtures("narrow_fp8")
def test_the_layer_takes_it_but_its_export_does_not(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    (layer, older), x = layers(), randn(2, 20, 32)
    assert 0.01 < torch.dist(layer(x), older(x)) / older(x).norm() < 0.1
    torch.testing.assert_close(export(layer, (x,))[0](x), older(x))


@pytest.mark.full
@pytest.mark.usefixtures("narrow_fp8")
def test_the_layer_under_compile(backend):
    layer, x = layers()[0], randn(2, 5, 32, grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(*(with_gradients(run(x), x, *layer.parameters()) for run in (compiled, layer)))


@pytest.mark.parametrize(
    ("capability", "inner", "message"),
    [
        (90, 16, "too narrow"),
        (90, 40, "multiples of 16"),
        (90, 32, "too few to gain"),
        (89, 32, "only for sm_90"),
    ],
)
def test_the_layer_says_once_where_it_does_not(monkeypatch, capability, inner, message):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    monkeypatch.setattr(fp8_choice, "BREAK_EVEN", 16)
    api.warn_once.cache_clear()
    (layer, older), x = layers(32, inner), randn(5, 32)
    with (
        cards.standing_in(cards.KNOWN_CARDS[capability]),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        assert_same([layer(x), layer(x[:2])], [older(x), older(x[:2])])
    assert [message in str(warning.message) for warning in said] == [True]
