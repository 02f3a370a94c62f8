"""Blocks are found by what they compute, however it is spelled, and never one that differs. On the kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from architectures import randomized
from layer_support import assert_agree, kinds, layer, left, twins
from support import DEVICE, HALF, OperatorCalls, randn
from torch import nn

pytestmark = pytest.mark.kernels


def vector(size=8):
    return nn.Parameter(torch.ones(size))


def scaled(self, x):
    mask = x.new_empty(x.shape[0], 1, 1).bernoulli_(0.5).div_(0.5)
    return x + self.c(F.gelu(self.a(self.norm(x)))) * self.gain * mask * 0.3


def in_place(self, x):
    hidden = x.clone()
    hidden += self.c(F.relu(self.a(x), True))
    return self.norm(hidden)


def joined_gate(self, x):
    gate, up = self.wide(x).chunk(2, -1)
    return self.c(F.silu(gate) * up)


def up_before_gate(self, x):
    up, gate = self.wide(x).split(12, -1)
    return self.c(F.gelu(gate) * up)


BLOCKS = {
    "gated": (lambda self, x: self.c(self.b(x) * F.silu(self.a(x))), {"gated MLP", "shared input"}),
    "joined-gate": (joined_gate, {"gated MLP"}),
    "up-before-gate": (up_before_gate, {"gated MLP", "joined projections"}),
    "pre-norm": (
        lambda self, x: self.second(y := x + self.c(F.gelu(self.a(self.norm(x))))) + y,
        {"LayerNorm", "RMSNorm", "MLP", "dense + residual + norm", "residual"},
    ),
    "post-norm": (
        lambda self, x: self.norm((y := self.norm(x + self.c(self.a(x) * self.b(x)))) + self.c(F.relu6(self.a(y)))),
        {"LayerNorm", "MLP", "dense + residual + norm", "shared input"},
    ),
    "in-place": (in_place, {"LayerNorm", "MLP", "dense + residual + norm"}),
    "layer-scale": (scaled, {"LayerNorm", "MLP", "dense + layer scale + drop path + residual"}),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("forward", "expected"), BLOCKS.values(), ids=BLOCKS)
def test_blocks(forward, expected, autocast):
    models = twins(layer(forward, wide=nn.Linear(8, 24), gain=vector(), second=nn.RMSNorm(8)))
    with OperatorCalls() as seen:
        assert_agree(models, randn(4, 3, 8), autocast=autocast)
    assert kinds(models[0]) == expected
    assert seen.calls


ACTIVATIONS = {
    "gelu": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), True),
    "gelu_tanh": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3)))), True),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), True),
    "silu": (lambda x: x / (1 + (-x).exp()), True),
    "squared_relu": (lambda x: torch.relu(x) ** 2, True),
    "hardswish": (lambda x: F.hardswish(4 * x), False),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.2), True),
    "another constant": (lambda x: x * torch.sigmoid(1.7 * x), False),
    "straight through": (lambda x: x + (F.silu(x) - x).detach(), False),
    "clamped far out": (lambda x: x.clamp(max=1e4) * torch.sigmoid(x), False),
    "through 16 bits": (lambda x: x.half().float() * torch.sigmoid(x), False),
}


@pytest.mark.parametrize(("activation", "is_whole"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations(activation, is_whole):
    models = twins(layer(lambda self, x: self.c(activation(self.a(x)))))
    assert_agree(models, 3 * randn(5, 8))
    assert (kinds(models[0]) == {"MLP"} and not left(models[0])) == is_whole


def channels_first(x, w, eps):
    mean = x.mean(1, keepdim=True)
    return w[:, None] * ((x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + eps)) + w[:, None]


NORMS = {
    "offset": (lambda x, w, eps: (1 + w) * (x / (x.square().mean(-1, True) + eps).sqrt()), "RMSNorm"),
    "variance": (lambda x, w, eps: (x - x.mean(-1, True)) * (x.var(-1, False, True) + eps).rsqrt() * w, "LayerNorm"),
    "weight first": (lambda x, w, eps: w * x * (x.square().mean(-1, True) + eps).rsqrt(), "RMSNorm"),
    "channels first": (channels_first, "LayerNorm"),
    "epsilon outside": (lambda x, w, eps: w * (x / (x.square().mean(-1, True).sqrt() + eps)), None),
    "unbiased": (lambda x, w, eps: w * ((x - x.mean(-1, True)) / (x.var(-1, True, True) + eps).sqrt()), None),
    "detached": (lambda x, w, eps: w * (x / (x.square().mean(-1, True) + eps).sqrt().detach()), None),
}


@pytest.mark.parametrize(("formula", "kind"), NORMS.values(), ids=NORMS)
def test_norms(formula, kind):
    models = twins(layer(lambda self, x: formula(x, self.weight, 1e-5), weight=vector()))
    assert_agree(models, randn(3, 8, 8))
    assert kinds(models[0]) == ({kind} if kind else set())


def halves(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def partial(x, cos, sin):
    a, b = x[..., :4].chunk(2, -1)
    return torch.cat([x[..., :4] * cos[..., :4] + torch.cat([-b, a], -1) * sin[..., :4], x[..., 4:]], -1)


def pairs(x, cos, sin):
    a, b = x.unflatten(-1, (4, 2)).unbind(-1)
    return torch.stack([a * cos[..., :4] - b * sin[..., :4], b * cos[..., :4] + a * sin[..., :4]], -1).flatten(-2)


def pairs_to_halves(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., 4:], sin[..., 4:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def mirrored(x, cos, sin):
    return x * cos + torch.cat([x[..., 4:], -x[..., :4]], -1) * sin


@pytest.mark.parametrize("rotate", [halves, partial, pairs, pairs_to_halves, mirrored])
def test_rotary_embeddings(rotate):
    def forward(self, x):
        return rotate(self.wide(x).unflatten(-1, (3, 8)).transpose(1, 2), self.cos, self.sin)

    models = twins(layer(forward, wide=nn.Linear(8, 24), cos=randn(5, 8), sin=randn(5, 8)))
    assert_agree(models, randn(2, 5, 8))
    assert ("rotary embedding" in kinds(models[0])) == (rotate is not mirrored)


class Attention(nn.Module):
    def __init__(self, joined, bias):
        super().__init__()
        self.joined, self.out = joined, nn.Linear(32, 32)
        self.layers = nn.ModuleList(nn.Linear(32, width, bias) for width in ([96] if joined else [32] * 3))

    def forward(self, x, p=0.0):
        parts = self.layers[0](x).chunk(3, -1) if self.joined else [layer(x) for layer in self.layers]
        query, key, value = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(query * 0.5, key, value, dropout_p=p).transpose(1, 2).flatten(2))


@pytest.mark.combinations
@pytest.mark.parametrize("frozen", ["nothing", "0.weight", "0.bias"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_query_key_and_value(joined, bias, autocast, frozen):
    model = randomized(Attention(joined, bias)).to(DEVICE)
    for name, param in model.named_parameters():
        param.requires_grad_(not name.endswith(frozen))
    models = twins(model)
    assert_agree(models, randn(2, 3, 32), autocast=autocast)
    assert not left(models[0])


@pytest.mark.parametrize("joined", [False, True])
def test_attention_with_dropout_copies_and_concatenates_nothing(joined):
    model, _ = twins(randomized(Attention(joined, True)).to(DEVICE, HALF))
    input = randn(2, 3, 32, dtype=HALF, grad=True)
    model(input, 0.1)
    with torch.profiler.profile() as profile:
        out = model(input, 0.1)
        torch.autograd.grad(out, [input, *model.parameters()], torch.ones_like(out))
    assert not {event.name for event in profile.events()} & {"aten::cat", "aten::clone", "aten::stack"}


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x).mul_(0.5) * self.b(x).view(-1, 4).view(2, 3, 12),
        lambda self, x: (self.a(x), self.b(x).detach()),
        lambda self, x: self.a(y := x.clone()).detach() * self.b(y.mul_(2)),
        lambda self, x: self.wide(x).chunk(2, -1)[1],
        lambda self, x: [part.sin() for part in self.wide(x).view(2, 3, 2, 3, 4).unbind(3)],
        lambda self, x: self.wide(x).split([4, 20], -1),
    ],
    ids=["in-place", "unused", "changed-input", "half-used", "interleaved", "uneven"],
)
def test_however_projections_are_used_the_result_is_the_models(forward):
    assert_agree(twins(layer(forward, wide=nn.Linear(8, 24))), randn(2, 3, 8))


def test_written_attention():
    def forward(self, x):
        scores = x @ x.mT * 0.3 + self.bias
        return F.dropout(scores.softmax(-1, dtype=torch.float32).to(x.dtype), 0.0) @ x

    models = twins(layer(forward, bias=nn.Parameter(torch.zeros(3, 3))))
    assert_agree(models, randn(2, 3, 8))
    assert (kinds(models[0]), left(models[0])) == ({"softmax"}, [])


@pytest.mark.parametrize("norm_first", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_torchs_transformer(norm_first):
    model = nn.Transformer(16, 2, 1, 1, 24, 0.0, "gelu", batch_first=not norm_first, norm_first=norm_first)
    models = twins(randomized(model).to(DEVICE))
    padding = torch.arange(4, device=DEVICE) >= torch.tensor([[4], [3], [4], [2]], device=DEVICE)
    causal = nn.Transformer.generate_square_subsequent_mask(4, DEVICE)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": causal}
    assert_agree(models, randn(4, 4, 16), randn(4, 4, 16), **masks)
    assert {"multi-head attention", "MLP", "dense + residual + norm"} <= kinds(models[0])
    assert not left(models[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_attention_with_its_weights(batch_first):
    models = twins(randomized(nn.MultiheadAttention(16, 2, batch_first=batch_first, kdim=8, vdim=8)).to(DEVICE))
    assert_agree(models, randn(3, 3, 16), randn(3, 3, 8), randn(3, 3, 8))
    assert kinds(models[0]) == {"multi-head attention"}


def test_dropout_follows_its_module():
    model, _ = twins(layer(lambda self, x: self.drop(torch.sigmoid(self.a(x))), drop=nn.Dropout()))
    input = randn(40, 8)
    assert model(input).all()
    model.drop.p = 0.5
    assert 0.4 < (model(input) == 0).float().mean() < 0.6
    assert model.eval()(input).all()
