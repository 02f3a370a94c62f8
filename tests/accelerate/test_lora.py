"""Low-rank adapters under `accelerate`, against PEFT's own code."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from accelerate_support import assert_twins_agree, batch, build
from layer_support import assert_agree, kinds, layer, left, ran, results, twins
from support import DEVICE, HALF, OperatorCalls
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchweld

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]


def config(targets="all-linear", **options):
    return peft.LoraConfig(**{"r": 2, "target_modules": targets, "init_lora_weights": False} | options)


def with_adapters(model, *arguments, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(*arguments, **options))


def feed_forward(*arguments, dtype=torch.float32, **options):
    def forward(self, x):
        normed = self.norm(x)
        return x + self.c(F.silu(self.a(normed)) * self.b(normed))

    return with_adapters(layer(forward).to(dtype), *arguments, **options)


def tokens(dtype=torch.float32):
    return torch.randn(2, 5, 8, device=DEVICE, dtype=dtype)


def operators(model, *inputs, **options):
    with OperatorCalls() as seen:
        results(model, *inputs, **options)
    return {call._opname for call in seen.calls}


@pytest.mark.parametrize("accelerate_first", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_llama_keeps_its_other_fusions(accelerate_first):
    original = build("llama")
    model = (
        torchweld.accelerate(copy.deepcopy(original), fuse_loss=True) if accelerate_first else copy.deepcopy(original)
    )
    models = [with_adapters(one, task_type="CAUSAL_LM") for one in (model, original)]
    if not accelerate_first:
        torchweld.accelerate(models[0], fuse_loss=True)
    with OperatorCalls() as seen:
        assert_twins_agree(models, **batch("llama"))
    names = {call._opname for call in seen.calls}
    assert {"lora_forward", "lora_backward", "gated_forward", "rotate", "linear_cross_entropy"} <= names
    assert "gated_backward" not in names
    assert {"LoRA", "gated MLP", "rotary embedding", "residual + norm"} <= kinds(models[0])
    assert not torchweld.acceleration_report(models[0]).left


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=pytest.mark.full)])
def test_packed_and_replayed(fp8, captures):
    original = with_adapters(build("llama", num_hidden_layers=2, use_cache=False), task_type="CAUSAL_LM")
    models = (
        torchweld.accelerate(copy.deepcopy(original), pack=True, graphs=True, fp8=fp8),
        original,
    )
    for _ in range(4):
        assert_twins_agree(models, **batch("llama"))
    assert ran(models[0], "packed") == ran(models[0], "replayed") == [True, True]
    assert "LoRA" in kinds(models[0])


@pytest.mark.full
@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(
    ("family", "targets"), [("gpt2", "all-linear"), ("bert", ["query", "value"]), ("t5-gated", "all-linear")]
)
def test_other_families(family, targets):
    models = twins(with_adapters(build(family), targets, bias="all"))
    assert_twins_agree(models, **batch(family))
    assert "LoRA" in kinds(models[0])


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_of_fp32_adapters_on_a_narrow_base_are_as_accurate_as_pefts(autocast):
    original = feed_forward(dtype=HALF)
    model = torchweld.accelerate(copy.deepcopy(original))
    assert {param.dtype for param in model.parameters() if param.requires_grad} == {torch.float32}
    # With so few weights, either may be well ahead by chance on one batch. The interpreter is too slow for many.
    batches = torch.randn(64 if DEVICE.type == "cuda" else 3, 2, 100, 8, device=DEVICE, dtype=HALF)

    def gradients(model, dtype, autocast=False):
        grads, trained = [], [param for param in model.parameters() if param.requires_grad]
        for x, upstream in batches.to(dtype):
            with torch.autocast(DEVICE.type, HALF, autocast):
                out = model(x)
            grads += torch.autograd.grad(out, trained, upstream)
        return torch.cat([grad.flatten() for grad in grads])

    exact = gradients(copy.deepcopy(original).float(), torch.float32)
    errors = [torch.dist(gradients(one, HALF, autocast), exact) for one in (model, original)]
    assert errors[0] <= errors[1] * 1.1
    assert "LoRA" in kinds(model)
    assert not left(model)


@pytest.mark.parametrize("autocast", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_post_norm_layer_with_a_trainable_base_and_a_plain_sibling(autocast):
    def forward(self, x):
        return self.norm(x + self.c(self.a(x) * self.b(x).cos()))

    models = twins(with_adapters(layer(forward), ["a", "c"]).requires_grad_())
    assert_agree(models, tokens(), autocast=autocast)
    assert "LoRA" in kinds(models[0])


def test_switching_scaling_disabling_and_merging():
    original = feed_forward(use_rslora=True, rank_pattern={"b": 3}, alpha_pattern={"a": 5})
    original.add_adapter("second", config(["a", "c"], r=4))
    models, x = twins(original), tokens()

    def halve(model):
        model.base_model.model.c.scale_layer(0.5)

    for change in [
        lambda model: model.base_model.set_adapter(["default", "second"]),
        halve,
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: (model.base_model.enable_adapter_layers(), model.set_adapter("second")),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
    ]:
        for model in models:
            change(model)
        assert_agree(models, x)
    assert "lora_backward" in operators(models[0], x)
    assert_agree([model.merge_and_unload() for model in models], x)


def test_dropout_has_a_mask_for_each_adapter_that_recomputation_draws_again():
    def forward(self, x):
        return self.a(x), self.b(x)

    model = layer(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    model = torchweld.accelerate(with_adapters(model, ["a", "b"], r=8, lora_alpha=8, lora_dropout=0.25))
    for name, param in model.named_parameters():
        nn.init.eye_(param) if "lora" in name else nn.init.zeros_(param)
    x = torch.ones(300, 8, device=DEVICE)
    found = results(model, x)
    first, second = found["outs"]
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert ((first > 0) & (second > 0)).float().mean().item() == pytest.approx(0.75**2, abs=0.04)
    torch.testing.assert_close(found["inputs"][0], first * first.cos() + second * second.cos())
    torch.manual_seed(0)
    outs = checkpoint(model, x.requires_grad_(), use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(sum(out.sin().sum() for out in outs), x)[0], found["inputs"][0])
    assert "LoRA" in kinds(model)
    torch.testing.assert_close(model.eval()(x), (x, x))


def test_selective_checkpointing_may_keep_the_products():
    models, x = twins(feed_forward()), tokens()
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    )
    expected = results(models[0], x)["inputs"][0]
    out = checkpoint(models[0], x.requires_grad_(), use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(out.sin().sum(), x)[0], expected)
    assert "LoRA" in kinds(models[0])


@pytest.mark.usefixtures("quickly")
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, *(pytest.param(one, marks=pytest.mark.full) for one in ({"lora_bias": True}, {"r": 130}))],
)
def test_other_kinds_run_as_written(options):
    models = twins(feed_forward(**options))
    assert_agree(models, tokens())
    assert "LoRA" not in kinds(models[0])


def _by_hand(self, x):
    out = self.a(x)
    out += (0.5 * (x @ self.down.T)) @ self.up.T / 4
    return out.relu_()


def _joined_gate(self, x):
    gate, up = self.wide(x).chunk(2, -1)
    gated = F.gelu(gate) * up
    return self.a(gated) + F.linear(F.linear(gated, self.down), self.up)


def _unused_sibling(self, x):
    return self.b(x), (self.a(x) + F.linear(F.linear(x, self.down), self.up)).detach()


def _computed_factor(self, x):
    return self.b(x) * (self.a(x) + F.linear(F.linear(x, self.down * 2), self.up.tanh()))


def _kept_base(self, x):
    base = self.a(x)
    return base, base + F.linear(F.linear(x, self.down), self.up)


def _kept_hidden(self, x):
    hidden = F.linear(x, self.down)
    return hidden, self.a(x) + F.linear(hidden, self.up)


def _other_input(self, x):
    return self.a(x) + F.linear(F.linear(x.detach(), self.down), self.up)


def _difference(self, x):
    return self.a(x) - F.linear(F.linear(x, self.down), self.up)


@pytest.mark.parametrize(
    ("forward", "fuses"),
    [(forward, True) for forward in (_by_hand, _joined_gate, _unused_sibling, _computed_factor)]
    + [(forward, False) for forward in (_kept_base, _kept_hidden, _other_input, _difference)],
)
def test_adapters_are_known_by_what_they_compute(forward, fuses):
    factors = {"down": nn.Parameter(torch.empty(2, 8)), "up": nn.Parameter(torch.empty(12, 2))}
    models = twins(layer(forward, wide=nn.Linear(8, 16), **factors))
    assert_agree(models, tokens())
    assert ("LoRA" in kinds(models[0])) == fuses


@pytest.mark.gpu
def test_the_compiler_backend():
    torch.compiler.reset()
    original = feed_forward()
    model, x = copy.deepcopy(original), tokens()
    model.compile(backend="torchweld", fullgraph=True)
    assert_agree((model, original), x)
