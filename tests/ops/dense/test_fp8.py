"""The FP8 kernels against their reference, and the layers against float64 and the tensorwise recipe."""

import pytest
import torch
import torch.nn.functional as F
from fp8_support import assert_as_accurate
from support import DEVICE, DTYPES, HALF, assert_same, capture, no_sync, randn, saved_tensors
from torch.utils._pytree import tree_leaves

from torchweld._bench.tensorwise import tensorwise_linear
from torchweld._core import random
from torchweld._ops.dense.fp8 import api, formats, operators, reference
from torchweld._ops.dense.fp8.autograd import ActivationForm, NormForm
from torchweld._ops.dense.fp8.copies import kept_copies


def assert_round_alike(ours, expected):
    """Sums and activations differ in fp32's last bits, which now and then moves a value to its neighbour."""
    for actual, wanted in zip(ours, expected, strict=True):
        if wanted is None:
            assert actual is None
        elif wanted.itemsize == 1:
            assert (actual.float() != wanted.float()).float().mean() < 0.005
            torch.testing.assert_close(actual.float(), wanted.float(), rtol=0.26, atol=2**-9)
        elif wanted.numel() == 1:
            torch.testing.assert_close(actual[:1], wanted, rtol=1e-4, atol=0)
        else:
            torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-5 * wanted.abs().max().item())


def every_half(largest):
    """Each fp16 value up to the format's largest: all of its own values, and all ties between them."""
    values = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(torch.float16)
    values = torch.where(values.abs() <= largest, values, 0).view(64, 1024)
    values[:, 0] = largest
    return values


@pytest.mark.kernels
def test_casts_round_as_torch_does():
    values = every_half(448)
    for ours, expected in zip(operators.fp8_rows([values]), reference.fp8_rows([values]), strict=True):
        assert_same(ours.float(), expected.float())
    values = every_half(57344)
    ours, expected = (ops.fp8_gradient([values], True, True, False) for ops in (operators, reference))
    assert_same([ours[0].float(), ours[1].float()], [expected[0].float(), expected[1].float()])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "width"),
    [(37, 48), pytest.param(131, 1040, marks=pytest.mark.full), pytest.param(300, 14336, marks=pytest.mark.gpu)],
)
def test_kernels_agree_with_the_reference(rows, width, poison):
    x, hidden, seed = randn(rows, width, dtype=HALF), randn(rows, 2 * width, dtype=HALF), random.draw_seed(DEVICE)
    stack, vectors = [randn(16, width, dtype=HALF), x], randn(3, width, dtype=HALF)
    scale = torch.tensor(0.05, device=DEVICE)
    norm = {"weight": vectors[0], "bias": vectors[1], "unit_offset": True}

    def run(ops):
        normed = ops.fp8_norm_rows(
            x, input_bias=vectors[2], residual=hidden[:, :width], seed=seed, eps=1e-5, center=True, p=0.25, **norm
        )
        return (
            *ops.fp8_rows(stack), ops.fp8_columns(stack, scale), *normed,
            ops.fp8_columns([normed[2]], scale, statistics=normed[3], **norm),
            *ops.fp8_activation_rows(hidden, seed, "silu", True, 0.25),
            *ops.fp8_gradient([x, hidden[:, 16:]], True, True, True),
            *ops.fp8_activation_gradient(
                x, hidden, seed=seed, result_scale=scale, activation="silu", p=0.25, by_rows=True, by_columns=True,
                sums=True,
            ),
        )  # fmt: skip

    assert_round_alike(run(operators), run(reference))


@pytest.mark.kernels
@pytest.mark.parametrize("spike", [1.0, 100.0, 3e4])
@pytest.mark.parametrize("others", [1.0, 0.0])
def test_a_gradient_above_the_guess_is_written_again(monkeypatch, spike, others):
    monkeypatch.setattr(formats, "SAMPLED_FROM", 0)
    grad, hidden = randn(131, 48, dtype=HALF) * others, randn(131, 48, dtype=HALF)
    grad[70, 5], hidden[70, 5] = spike, 3.0  # In a row that is not sampled.
    options = {"seed": None, "result_scale": None, "activation": "gelu", "p": 0.0, "sums": False}
    ours, expected = (
        ops.fp8_activation_gradient(grad, hidden, by_rows=True, by_columns=True, **options)
        for ops in (operators, reference)
    )
    assert_round_alike(ours, expected)
    assert (ours[0].float()[70, 5] * ours[2][0]).item() == pytest.approx(spike * 1.012, rel=0.13)


def block(linear, x, residual, gain, gate, up, down, bias):
    total = x + residual
    normed = F.rms_norm(total, gain.shape, gain, 1e-5)
    return linear(F.silu(linear(normed, gate, None)) * linear(normed, up, None), down, bias), total


def fused_block(x, residual, gain, gate, up, down, bias):
    norm, last = (
        api.Norm(NormForm(1e-5, False), gain, None, residual),
        api.Last(ActivationForm("silu", True), down, bias),
    )
    return api.layers(x, [gate, up], [None, None], x.dtype, norm=norm, last=last, returns_input=True)


def block_inputs(rows=75, dtype=HALF):
    shapes = [(96, 48), (96, 48), (48, 96)]
    tensors = [randn(rows, 48), randn(rows, 48), 1 + 0.1 * randn(48), *(randn(*s) / 7 for s in shapes), randn(48)]
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


def outcome(function, inputs, upstream):
    outs = function(*inputs)
    outs = [outs] if torch.is_tensor(outs) else outs
    return [*outs, *torch.autograd.grad(outs, inputs, [upstream.to(out.dtype) for out in outs])]


def _token(tensor):
    tensor[3] *= 1000


def _channel(tensor):
    tensor[:, 5] *= 300


def _value(tensor):
    tensor[7, 9] = 3000 * tensor.std()


@pytest.mark.combinations
@pytest.mark.parametrize("outlier", [None, _token, _channel, _value])
@pytest.mark.parametrize("where", ["input", "weight", "upstream"])
def test_a_layer_is_as_accurate_as_the_tensorwise_recipe(backend, outlier, where):
    tensors = {"input": randn(150, 128), "weight": randn(128, 128) / 30, "upstream": randn(150, 128) / 100}
    if outlier:
        outlier(tensors[where])
    *inputs, upstream = (tensor.to(HALF).requires_grad_() for tensor in tensors.values())
    assert_as_accurate(
        outcome(lambda x, weight: api.layers(x, [weight], [None], HALF), inputs, upstream),
        outcome(tensorwise_linear, inputs, upstream),
        outcome(F.linear, [tensor.double() for tensor in inputs], upstream),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_block_is_as_accurate_as_the_tensorwise_recipe(backend, dtype):
    inputs, upstream = block_inputs(dtype=dtype), randn(75, 48)
    assert_as_accurate(
        outcome(fused_block, inputs, upstream),
        outcome(lambda *tensors: block(tensorwise_linear, *tensors), inputs, upstream),
        outcome(lambda *tensors: block(F.linear, *tensors), [tensor.double() for tensor in inputs], upstream),
    )


def test_the_tensorwise_recipe_here_is_torchaos():
    float8 = pytest.importorskip("torchao.float8")
    layer = torch.nn.Sequential(torch.nn.Linear(64, 48, bias=False, device=DEVICE))
    float8.convert_to_float8_training(layer, config=float8.Float8LinearConfig(emulate=True))
    inputs, upstream = [randn(32, 64, grad=True), layer[0].weight], randn(32, 48)
    theirs = outcome(lambda x, _: layer(x), inputs, upstream)
    torch.testing.assert_close(outcome(tensorwise_linear, inputs, upstream), theirs, rtol=1e-3, atol=1e-3)


def test_no_scale_outlives_its_call(backend):
    """So a jump, such as a changed loss scale, changes the results by its factor and by nothing else."""
    inputs, upstream = block_inputs(9, torch.float32), randn(9, 48)
    usual = outcome(fused_block, inputs, upstream)
    for factor in (2.0**40, 2.0**-40):
        assert_same([grad / factor for grad in outcome(fused_block, inputs, upstream * factor)[2:]], usual[2:])


def test_a_token_does_not_depend_on_the_others(backend):
    x, residual, *params = block_inputs(9)
    louder = torch.cat([x[:4], 100 * x[4:]])
    assert_same(fused_block(louder, residual, *params)[0][:4], fused_block(x, residual, *params)[0][:4])


@pytest.mark.parametrize("rows", [0, 1])
def test_zeros_give_zeros(backend, rows, poison):
    inputs = [torch.zeros_like(tensor, requires_grad=True) for tensor in block_inputs(rows)]
    results = outcome(fused_block, inputs, torch.zeros(rows, 48, device=DEVICE))
    assert_same(results, [torch.zeros_like(tensor) for tensor in (*inputs[:2], *inputs)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_overflow_reaches_every_gradient(backend, value):
    """A loss scaler has to see it, although the conversion to FP8 turns infinity into the largest value."""
    inputs, upstream = block_inputs(9), randn(9, 48)
    upstream[4, 7] = value
    assert not any(grad.isfinite().all() for grad in outcome(fused_block, inputs, upstream)[2:])
    x = randn(9, 48, dtype=HALF)
    x[2, 3] = value
    assert not api.layers(x, [inputs[3]], [None], HALF)[0][2].isfinite().any()


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("learning", [(0,), (2,), (4,), (5,), (6,)])
def test_any_input_may_learn_alone(backend, learning):
    inputs, upstream = block_inputs(9), randn(9, 48, dtype=HALF)
    expected = torch.autograd.grad(fused_block(*inputs)[0], inputs, upstream)
    inputs = [tensor.detach().requires_grad_(index in learning) for index, tensor in enumerate(inputs)]
    fused_block(*inputs)[0].backward(upstream)
    assert_same([x.grad for x in inputs], [grad if at in learning else None for at, grad in enumerate(expected)])


def test_an_unused_result_gives_its_layer_no_gradient(backend):
    x, _, gain, first, second, _, _ = block_inputs(9)
    for norm in (None, api.Norm(NormForm(1e-5, True), gain, None)):
        results = api.layers(x, [first, second], [None, None], HALF, norm=norm, returns_input=True)
        grads = torch.autograd.grad(results[0].sum(), [first, second], allow_unused=True, retain_graph=True)
        assert [grad is None for grad in grads] == [False, True]
        grads = torch.autograd.grad(results[2].sum(), [x, first, gain], allow_unused=True)
        assert_same(grads, (torch.ones_like(x), None, None))


def test_backward_keeps_neither_the_norm_nor_the_activation(backend):
    inputs = block_inputs(100)
    with saved_tensors() as saved:
        fused_block(*inputs)
    assert sorted(x.shape[1] for x in saved if x.dim() == 2 and len(x) == 100) == [2, 48, 2 * 96]


def test_backward_gets_every_tensor_through_autograd(backend):
    """With `graphs=True`, the memory of any other is given to the next layer."""
    node = fused_block(*block_inputs(3))[0].grad_fn
    assert [name for name, value in vars(node).items() if any(map(torch.is_tensor, tree_leaves(value)))] == []


def _fused_step(weight):
    weight.requires_grad_().grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], 0.1, fused=True).step()


def _swap_two_values(weight):
    weight.data[5, [3, 4]] = weight.data[5, [4, 3]]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_kept_copies_follow_every_write(dtype):
    weights = [torch.nn.Parameter(randn(32, 48, dtype=dtype), requires_grad=False) for _ in range(2)]
    x, upstream = randn(9, 48, dtype=dtype, grad=True), randn(9, 32)
    writes = [
        lambda weight: None,
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data[31, 47].add_(50),
        _swap_two_values,
        lambda weight: setattr(weight, "data", torch.randn_like(weight)),
        _fused_step,
    ]
    for write in writes:
        write(weights[1])
        copies = kept_copies(weights)
        assert copies is not None
        kept, fresh = (
            outcome(lambda x, some=some: api.layers(x, weights, [None] * 2, dtype, copies=(some, None)), [x], upstream)
            for some in (copies, None)
        )
        assert_same(kept, fresh)


@pytest.mark.kernels
def test_unchanged_weights_are_not_quantized_again():
    weight = torch.nn.Parameter(randn(32, 48, dtype=HALF))
    assert kept_copies([weight]) is None
    weight.grad = torch.ones_like(weight)
    copies = kept_copies([weight])
    operators.fp8_refresh([weight], *copies)
    for layout in (copies.by_rows, copies.by_columns):
        layout.view(torch.uint8).zero_()
    operators.fp8_refresh([weight], *copies)
    assert not copies.by_rows.float().any()
    assert not copies.by_columns.float().any()


@pytest.mark.gpu
def test_a_graph_replays_it_with_new_weights_and_no_sync():
    x, residual, gain, *weights, bias = block_inputs()
    weights = [torch.nn.Parameter(weight, requires_grad=False) for weight in weights]
    upstream = randn(75, 48)

    def run(keeps):
        copies = (kept_copies(weights[:2]), kept_copies(weights[2:])) if keeps else (None, None)
        norm = api.Norm(NormForm(1e-5, False), gain, None, residual)
        last = api.Last(ActivationForm("silu", True), weights[2], bias)
        options = {"norm": norm, "last": last, "copies": copies}
        return outcome(lambda x: api.layers(x, weights[:2], [None] * 2, HALF, **options), [x], upstream)

    graph, results = capture(lambda: [result.detach() for result in run(True)])
    weights[1].data.mul_(300)
    graph.replay()
    run(False)
    with no_sync():
        expected = run(False)
    assert_same(results, expected)
