"""Muon against torch's and against the iteration in float64."""

import pytest
import torch
from optimizer_support import assert_follows, copies, give_gradients, parameters, snapshot, through_a_file, train
from support import DEVICE, assert_same, channels_last, randn
from torch import nn

from torchweld import optim, sparsity
from torchweld._engine import newton_schulz

MATRICES = [(24, 40), (40, 24), (24, 40), (17, 17), (1, 9)]
PLAIN = {"lr": 1.0, "weight_decay": 0.0, "momentum": 0.0, "adjust_lr_fn": "original"}


def iterated(gradient, steps=5, coefficients=(3.4445, -4.775, 2.0315)):
    """The iteration in float64, on the singular values."""
    left, values, right = torch.linalg.svd(gradient.double().cpu(), full_matrices=False)
    values = values / values.norm().clamp(min=1e-7)
    for _ in range(steps):
        values = sum(factor * values ** (2 * power + 1) for power, factor in enumerate(coefficients))
    return (left * values @ right).to(gradient.device) * max(1, len(gradient) / gradient.shape[1]) ** 0.5


def direction(kind, gradient, **options):
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient.clone()
    kind([{"params": [param], **options}], **PLAIN).step()
    return -param.detach()


def with_spectrum(shape, values):
    left, right = (torch.linalg.qr(torch.randn(size, min(shape))).Q for size in shape)
    return (left * values @ right.T).to(DEVICE)


GRADIENTS = {
    "random": lambda shape: randn(*shape),
    "ill-conditioned": lambda shape: with_spectrum(shape, torch.logspace(0, -6, min(shape))),
    "one spike": lambda shape: with_spectrum(shape, torch.tensor([300.0] + [1.0] * (min(shape) - 1))),
    "rank one": lambda shape: randn(shape[0], 1) * randn(1, shape[1]),
    "constant": lambda shape: torch.full(shape, 0.3, device=DEVICE),
    "few columns": lambda shape: randn(*shape) * (torch.arange(shape[1], device=DEVICE) < 20),
    "one column": lambda shape: randn(*shape) * (torch.arange(shape[1], device=DEVICE) == 3),
    "zero": lambda shape: torch.zeros(shape, device=DEVICE),
    "huge": lambda shape: randn(*shape) * 1e12,
    "below eps": lambda shape: randn(*shape) * 1e-11,
}


def assert_as_accurate_as_torch(gradient, **options):
    exact = iterated(gradient, *options.values())
    ours, theirs = ((direction(kind, gradient, **options) - exact).norm() for kind in (optim.Muon, torch.optim.Muon))
    assert ours <= 2 * theirs


def assert_moved_alike(actual, expected, start, tolerance=0.04):
    for ours, theirs, first in zip(actual, expected, start, strict=True):
        assert (ours - theirs).norm() <= tolerance * (theirs - first).norm()


@pytest.mark.parametrize("make", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize("shape", [(48, 48), (40, 136), (135, 41)], ids=str)
@pytest.mark.parametrize("gram_form", [False, True])
@pytest.mark.combinations
def test_is_as_near_the_exact_iteration_as_torch(make, shape, gram_form, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_GRAM", 1 if gram_form else 512)
    assert_as_accurate_as_torch(make(shape))


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(136, 136), (136, 264), (264, 136)], ids=str)
def test_one_triangle_products(shape, monkeypatch, poison):
    monkeypatch.setattr(newton_schulz, "_LEAST_TRIANGLE", 8)
    monkeypatch.setattr(newton_schulz, "_LEAST_GRAM", 8)
    shape = [size + 256 * (DEVICE.type == "cuda") for size in shape]
    stack = torch.stack([GRADIENTS[name](shape) for name in ("random", "ill-conditioned")])
    for gradient, ours in zip(stack, direction(optim.Muon, stack), strict=True):
        exact = iterated(gradient)
        assert (ours - exact).norm() <= 2 * (direction(torch.optim.Muon, gradient) - exact).norm()


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_tall_gradient_with_few_rows(rows):
    assert_as_accurate_as_torch(randn(768, 512) * (torch.arange(768, device=DEVICE)[:, None] < rows))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["random", "one spike", "rank one", "constant", "few columns", "one column"])
def test_large_matrices(name):
    assert_as_accurate_as_torch(GRADIENTS[name]((1024, 2560)))


@pytest.mark.parametrize(
    ("steps", "coefficients"), [(0, (3, -4, 2)), (1, (3, -4, 2)), (14, (1.875, -1.25, 0.375)), (3, (4.08, -6.89, 2.92))]
)
def test_other_iterations(steps, coefficients, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_GRAM", 8)
    assert_as_accurate_as_torch(GRADIENTS["ill-conditioned"]((24, 72)), ns_steps=steps, ns_coefficients=coefficients)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}])
@pytest.mark.parametrize(("source", "destination"), [(torch.optim, optim), (optim, torch.optim)], ids=["in", "out"])
@pytest.mark.combinations
def test_takes_over_from_torch_and_hands_back(options, source, destination):
    first = source.Muon(parameters(MATRICES[:4]), lr=0.02, **options)
    start = copies(train(first, 2))
    second = destination.Muon(copies(start))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_moved_alike(train(second, 2, first=2), train(first, 2, first=2), start)
    buffers = [[entry["momentum_buffer"] for entry in each.state.values()] for each in (first, second)]
    assert_follows(*buffers)


def test_the_unclamped_rate_shrinks_for_a_wide_matrix():
    gradient = randn(8, 32)
    assert_follows(
        [direction(optim.Muon, gradient, adjust_lr_fn="spectral_unclamped")], [direction(optim.Muon, gradient) / 2]
    )


def test_a_group_without_muon_takes_adamw(backend):
    matrix, *rest = parameters([(6, 5), (7,), (3, 4)])
    twins = copies(rest)
    groups = [{"params": [matrix]}, {"params": rest[:1], "use_muon": False}]
    ours = optim.Muon([*groups, {"params": rest[1:], "use_muon": False, "betas": (0.8, 0.9), "lr": 0.1}], lr=0.02)
    groups = [{"params": twins[:1]}, {"params": twins[1:], "betas": (0.8, 0.9), "lr": 0.1}]
    theirs = torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1)
    for seed in range(2):
        for params, optimizer in (([*rest, matrix], ours), (twins, theirs)):
            give_gradients(params, seed, 1e-7)
            optimizer.step()
    assert_follows(rest, twins)


@pytest.mark.parametrize(
    ("make", "options", "rows"),
    [
        (lambda: randn(12, 3, 2, 2), {}, (12, 12)),
        (lambda: channels_last(randn(12, 5, 2, 2)), {}, (12, 20)),
        (lambda: randn(12, 5, 3), {"stacked": False}, (12, 15)),
        (lambda: randn(20, 12).T, {}, (12, 20)),
        (lambda: randn(12, 40)[:, ::2], {}, (12, 20)),
        (lambda: randn(3, 12, 2, 2).transpose(0, 1), {}, (12, 12)),
        (lambda: randn(3, 20, 12) * torch.tensor([1, 100, 0], device=DEVICE).view(3, 1, 1), {}, (20, 12)),
        (lambda: randn(3, 20, 12).mT, {}, (12, 20)),
        (lambda: randn(12, 3, 20).transpose(0, 1), {}, (12, 20)),
        (lambda: randn(2, 2, 6, 10), {"stacked": True}, (6, 10)),
    ],
)
def test_convolutions_stacks_and_layouts(make, options, rows):
    gradient = make()
    param = nn.Parameter(torch.empty_strided(gradient.shape, gradient.stride(), device=DEVICE).zero_())
    param.grad = gradient
    optim.Muon([{"params": [param], **options}], **PLAIN).step()
    expected = torch.stack([iterated(matrix) for matrix in gradient.reshape(-1, *rows)])
    assert (param.reshape(expected.shape) + expected).norm() < 0.02 * expected.norm()


def test_batches_are_cut_to_size_and_may_be_empty(monkeypatch, poison):
    shapes = [*MATRICES, (3, 24, 40), (0, 4), (4, 0), (0, 3, 3)]
    together = train(optim.Muon(parameters(shapes), lr=0.1), 1)
    monkeypatch.setattr(newton_schulz, "BATCH_VALUES", 2000)
    assert_moved_alike(train(optim.Muon(parameters(shapes), lr=0.1), 1), together, parameters(shapes), 0.003)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "remainder"), (torch.float16, "master")])
def test_16_bit_weights_follow_fp32_ones(dtype, precision):
    narrow = parameters(MATRICES[:2], dtype)
    wide = train(optim.Muon(copies(narrow, torch.float32), lr=1e-3), 3)
    train(optim.Muon(narrow, lr=1e-3, precision=precision), 3)
    assert_same(narrow, copies(wide, dtype))


@pytest.mark.parametrize("state_dtype", [None, torch.int8])
def test_pruned_weights_stay_zero(state_dtype):
    layer = nn.Linear(16, 8, bias=False, device=DEVICE)
    pruner, optimizer = sparsity.Pruner(layer), optim.Muon(layer.parameters(), state_dtype=state_dtype, **PLAIN)
    pruner.prune()
    pruner.attach(optimizer)
    start = layer.weight.detach().clone()
    train(optimizer, 1)
    assert torch.equal(layer.weight == 0, start == 0)
    assert_moved_alike(
        [layer.weight], [start - iterated(layer.weight.grad * (start != 0)) * (start != 0)], [start], 0.02
    )


def test_unscales_clips_and_skips(backend):
    plain, scaled = (optim.Muon(parameters(MATRICES[:2]), lr=0.1, max_grad_norm=limit) for limit in (None, 1.0))
    scaler = optim.GradScaler(DEVICE.type, 256.0)
    for seed, size in enumerate([1.0, torch.inf, 30.0]):
        params, twins = (optimizer.param_groups[0]["params"] for optimizer in (scaled, plain))
        before = snapshot(scaled)
        give_gradients(params, seed, size * scaler.scale(torch.ones((), device=DEVICE)).item())
        scaler.step(scaled)
        scaler.update()
        if size == torch.inf:
            assert_same(snapshot(scaled), before)
            continue
        give_gradients(twins, seed, size)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        plain.step()
    assert_moved_alike(params, twins, parameters(MATRICES[:2]), 0.005)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3,), {}, "use_muon=False"),
        ((3, 3), {"ns_steps": 100}, "ns_steps"),
        ((3, 3), {"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ((3, 3), {"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ((3, 3), {"momentum": -1}, "momentum"),
        ((3,), {"use_muon": False, "betas": (0.9, 1.0)}, "betas"),
    ],
)
def test_a_bad_group_is_refused(shape, options, message):
    optimizer = optim.Muon(parameters(MATRICES[:1]))
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": parameters([shape]), **options})
    assert len(optimizer.param_groups) == 1


def names_by_group(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    return [
        {**group, "params": list(map(names.get, group["params"]))}
        for group in optim.muon_param_groups(model, **options)
    ]


def test_the_usual_split():
    layers = {"words": nn.Embedding(9, 4), "conv": nn.Conv1d(4, 4, 3), "norm": nn.LayerNorm((4, 4), bias=False)}
    layers |= {"experts": nn.ParameterDict({"up": torch.ones(2, 4, 4), "up_bias": torch.ones(2, 4)})}
    model = nn.ModuleDict(layers | {name: nn.Linear(4, 4, bias=False) for name in ("hidden", "router", "head")})
    rest = ["words.weight", "conv.bias", "norm.weight", "experts.up_bias", "router.weight", "head.weight"]
    assert names_by_group(model, exclude=[model["router"]], lr=0.5) == [
        {"params": ["experts.up", "hidden.weight"]},
        {"params": ["conv.weight"], "stacked": False},
        {"params": rest, "use_muon": False, "lr": 0.5},
    ]


def test_the_split_asks_the_model_for_its_output_layer():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model.get_output_embeddings = lambda: model[0]
    assert [group["params"] for group in names_by_group(model)] == [["1.weight"], ["0.weight"]]


def test_a_single_output_is_the_output_layer():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    assert [group["params"] for group in names_by_group(model)] == [["0.weight"], ["1.weight"]]
