"""Attention's dropout, and our kernels in the place of SDPA."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, HALF, OperatorCalls, randn, with_gradients
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld import nn
from torchweld._bench.accuracy import check_error
from torchweld._core.cards import card_of
from torchweld._core.random import draw_seed
from torchweld._ops.attention.softmax.reference import probabilities
from torchweld._ops.attention.varlen.batched import attend_if_faster
from torchweld._ops.attention.varlen.reference import drop_scores, query_noise

pytestmark = pytest.mark.kernels
OPS = torch.ops.torchweld


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_have_the_rate_and_the_correlations_of_independent_draws(p):
    seed, queries, keys = torch.tensor(7), 4096, 256
    noise = query_noise(seed, 1, queries).t()
    kept = (drop_scores(torch.ones(queries, keys), seed, noise, torch.arange(keys), p) != 0).double()
    scores = (kept - (1 - p)) / (p * (1 - p)) ** 0.5
    between_keys = (scores.t() @ scores)[~torch.eye(keys, dtype=torch.bool)] / queries**0.5
    squares = (scores[:-1, :-32] * scores[1:, :-32] * scores[:-1, 32:] * scores[1:, 32:]).sum(0) / queries**0.5
    for normal in (scores.sum(0) / queries**0.5, scores.sum(1) / keys**0.5, between_keys, squares):
        assert normal.abs().max() < 5.5
        assert abs(normal.mean()) * len(normal) ** 0.5 < 5
        assert abs(normal.std() - 1) < 0.15


def formula(query, key, value, mask, p, is_causal):
    (batch, heads, queries, size), keys = query.shape, key.shape[2]
    key, value = (tensor.repeat_interleave(heads // key.shape[1], 1) for tensor in (key, value))
    mask = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).tril() if is_causal else mask
    scores, seed = query @ key.mT * size**-0.5, draw_seed(DEVICE)
    weights = probabilities(scores if mask is None else scores.masked_fill(~mask, -torch.inf)).to(value.dtype)
    noise = query_noise(seed, heads, batch * queries).view(heads, batch, queries, 1).transpose(0, 1)
    return drop_scores(weights, seed, noise, torch.arange(keys, device=DEVICE), p) @ value


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "mask_shape", "is_causal", "tokens_first"),
    [
        (70, 70, 2, None, False, False),
        (150, 150, 2, None, True, True),
        (3, 131, 1, None, True, False),
        (67, 80, 2, (2, 1, 67, 80), False, False),
        (5, 16, 1, (2, 1, 1, 16), False, True),
    ],
)
def test_equals_the_formula(queries, keys, key_heads, mask_shape, is_causal, tokens_first, poison):
    shapes = (queries, 2), (keys, key_heads), (keys, key_heads)
    if tokens_first:
        tensors = [randn(tokens, 2, heads, 32, dtype=HALF).permute(1, 2, 0, 3) for tokens, heads in shapes]
    else:
        tensors = [randn(2, tokens, heads, 32, dtype=HALF).transpose(1, 2) for tokens, heads in shapes]
    mask = None if mask_shape is None else randn(*mask_shape) > -0.5
    if mask is not None:
        mask[0, 0, 0] = False

    def results(function, dtype, **options):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        torch.manual_seed(1)
        return with_gradients(function(*leaves, mask, 0.2, is_causal, **options).float(), *leaves)

    with OperatorCalls() as seen:
        ours = results(attend_if_faster, HALF, enable_gqa=True)
    assert OPS.attention_backward.default in seen.calls
    for index, outcomes in enumerate(zip(ours, results(formula, HALF), results(formula, torch.float64), strict=True)):
        check_error(f"result {index}", outcomes[0].to(HALF), *outcomes[1:])


class SelfAttention(torch.nn.Module):
    def __init__(self, is_causal):
        super().__init__()
        self.is_causal, self.norm = is_causal, torch.nn.LayerNorm(8)

    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal, enable_gqa=True)


@pytest.mark.parametrize(("length", "key_heads"), [(65, 2), (197, 1)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.combinations
def test_a_converted_layer_attends_short_sequences_on_our_kernels(length, key_heads, is_causal, spread, poison):
    tensors = [spread * randn(2, length, heads, 64, dtype=HALF).transpose(1, 2) for heads in (2, key_heads, key_heads)]

    def results(function, dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in tensors]
        torch.manual_seed(1)
        return with_gradients(function(*leaves).float(), *leaves)

    with OperatorCalls() as seen:
        ours = results(torchweld.accelerate(SelfAttention(is_causal)), HALF)
    if card_of(DEVICE).capability == 90:
        assert OPS.attention_backward.default in seen.calls
    plain = functools.partial(formula, mask=None, p=0.0, is_causal=is_causal)
    for index, outcomes in enumerate(zip(ours, results(plain, HALF), results(plain, torch.float64), strict=True)):
        check_error(f"result {index}", outcomes[0].to(HALF), *outcomes[1:])


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.sampled(one_in=2)
def test_a_layers_gradients_reach_its_projection_with_no_copy(batch_first, monkeypatch):
    module = nn.MultiheadAttention(32, 2, 0.2, batch_first=batch_first, device=DEVICE, dtype=HALF)
    input, padding = randn(16, 16, 32, dtype=HALF, grad=True), randn(16, 16) > 1

    def results(module):
        torch.manual_seed(1)
        out = module(input, input, input, padding, need_weights=False)[0]
        return with_gradients(out.float(), input, module.in_proj_weight, module.in_proj_bias)

    with OperatorCalls() as seen:
        ours = results(module)
    assert OPS.pack_heads.default not in seen.calls
    torch.compiler.reset()
    compiled = results(torch.compile(module, fullgraph=True, backend="aot_eager"))
    monkeypatch.setattr("torchweld._transformer.attention.attend_if_faster", formula)
    for expected in (results(module), compiled):
        for one, other in zip(ours, expected, strict=True):
            assert torch.dist(one.float(), other.float()) <= 4 * torch.finfo(HALF).eps * other.float().norm()


class Attention(torch.nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.heads, self.dropout, self.wrap = 2, 0.2, wrap
        self.q, self.k, self.v = (torch.nn.Linear(32, 32, device=DEVICE) for _ in range(3))

    def forward(self, x):
        parts = [layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v)]
        p = self.dropout if self.training else 0.0
        return self.wrap(lambda *parts: F.scaled_dot_product_attention(*parts, dropout_p=p), *parts)


def directly(function, *inputs):
    return function(*inputs)


def step(model, wrap=directly):
    torch.manual_seed(1)
    input = randn(2, 5, 32, grad=True)
    with OperatorCalls() as seen, torch.autocast(DEVICE.type, HALF):
        out = wrap(model, input)
    out.float().square().sum().backward()
    grads = [input.grad, *(param.grad for param in model.parameters())]
    model.zero_grad()
    return torch.cat([tensor.flatten() for tensor in (out, *grads)]), OPS.attention_forward.default in seen.calls


def test_a_converted_module_trains_on_our_kernels_and_evaluates_on_torchs(monkeypatch):
    plain = Attention(directly)
    model = torchweld.accelerate(copy.deepcopy(plain))
    ours, on_kernels = step(model)
    assert on_kernels
    assert not step(model.eval())[1]
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *parts, dropout_p: formula(*parts, None, 0.2, False))
    assert torch.dist(ours, step(plain)[0]) <= 4 * torch.finfo(HALF).eps * ours.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_or_inside_a_converted_module_draws_the_same_mask(reentrant):
    def checkpointed(*arguments):
        return checkpoint(*arguments, use_reentrant=reentrant)

    plain = Attention(checkpointed)
    inside, around = (torchweld.accelerate(copy.deepcopy(plain)) for _ in range(2))
    around.wrap = directly
    for actual, expected in [(step(around, checkpointed), step(around)), (step(inside, checkpointed), step(plain))]:
        assert actual[1] == expected[1]
        assert torch.dist(actual[0], expected[0]) <= 4 * torch.finfo(HALF).eps * expected[0].norm()
