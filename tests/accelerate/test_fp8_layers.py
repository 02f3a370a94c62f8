"""`accelerate(model, fp8=True)`."""

import collections
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, loss_of, randomized, text
from fp8_support import assert_as_accurate, narrow_fp8  # noqa: F401
from layer_support import results
from rank_support import mesh_of, on_ranks, whole
from support import DEVICE, assert_same, randn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld._accelerate import program
from torchweld._bench.tensorwise import fp8_layers_of, use_tensorwise_recipe
from torchweld._core import cards
from torchweld._ops.dense.fp8 import api, copies

pytestmark = pytest.mark.usefixtures("narrow_fp8")


@pytest.fixture(autouse=True)
def _on_the_host_if_so_marked(request, monkeypatch):
    """Such a test is about the patterns, and on a GPU it would only build more variants of the same kernels."""
    if request.node.get_closest_marker("host"):
        for module in (__name__, "support", "layer_support"):
            monkeypatch.setattr(f"{module}.DEVICE", torch.device("cpu"))


def block(forward, **members):
    """It has linear layers `a` and `b` from 32 features to 48, `c` back to 32, and a `norm`."""
    module = type("Unseen", (nn.Module,), {"forward": forward})()
    usual = {"a": nn.Linear(32, 48), "b": nn.Linear(32, 48, False), "c": nn.Linear(48, 32), "norm": nn.LayerNorm(32)}
    for name, member in (usual | members).items():
        setattr(module, name, member)
    return module


def stack(forward, count=2):
    first = block(forward)
    return randomized(nn.Sequential(*(copy.deepcopy(first) for _ in range(count)))).to(DEVICE)


def with_fp8(model):
    return torchweld.accelerate(copy.deepcopy(model), fp8=True)


def with_tensorwise_recipe(model, names):
    use_tensorwise_recipe(model := copy.deepcopy(model), names)
    return model


@pytest.fixture
def rewritten(monkeypatch):
    """Collects the names of each rewritten graph's steps."""
    found, rewrite = [], program.rewrite

    def record(module, options):
        graph = rewrite(module, options)
        found.append([step.target.__name__ for step in graph.steps() if step.target.__name__ != "weight_copies"])
        return graph

    monkeypatch.setattr(program, "rewrite", record)
    return found


def gated(self, x):
    normed = self.norm(x)
    return x + self.c(self.b(normed) * F.silu(self.a(normed)))


def post_norm(self, x):
    return self.norm(x + self.c(F.gelu(self.a(x))))


def relu(self, x):
    return x + self.c(self.a(self.norm(x)).relu())


def hidden_used_twice(self, x):
    hidden = self.a(x)
    return x + self.c(F.silu(hidden) * self.b(x)) + hidden[..., :32]


def sum_used_first(self, x):
    total = x + x.sin()
    normed, early = self.norm(total), total.cos()
    return early + self.c(self.a(normed).tanh())


@pytest.mark.host
@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (gated, ["fp8_layers", "add_residual"]),
        (post_norm, ["fp8_layers", "norm"]),
        (relu, ["fp8_layers", "add_residual"]),
        (hidden_used_twice, ["fp8_layers", "gate", "fp8_layers", "add_residual"]),
        (sum_used_first, ["norm", "fp8_layers", "fp8_layers", "add_residual"]),
    ],
)
@pytest.mark.usefixtures("quickly")
def test_blocks_become_few_steps_and_are_as_accurate_as_the_tensorwise_recipe(forward, steps, rewritten):
    model, x = stack(forward, 1), randn(3, 70, 32)
    ours = with_fp8(model)
    actual = results(ours, x)
    assert rewritten == [steps]
    outcomes = (
        actual,
        results(with_tensorwise_recipe(model, fp8_layers_of(ours)), x),
        results(model.double(), x.double()),
    )
    assert actual["strides"] == outcomes[2]["strides"]
    tensors = ([x for x in torch.utils._pytree.tree_leaves(one) if torch.is_tensor(x)] for one in outcomes)
    assert_as_accurate(*tensors, chance=1.5)


def _full(*names):
    return [pytest.param(name, marks=[pytest.mark.full, pytest.mark.host]) for name in names]


@pytest.mark.parametrize(
    "name", ["Llama", *_full("GPT-2", "BERT", "Phi-3", "Gemma 3", "GPT-NeoX", "T5 v1.1", "Qwen2", "ViT (timm)")]
)
@pytest.mark.usefixtures("quickly")
def test_architectures_are_as_accurate_as_the_tensorwise_recipe(name):
    library, build, make_inputs = ARCHITECTURES[name]
    pytest.importorskip(library)
    model, inputs = (
        randomized(build(**{"use_cache": False} if library == "transformers" else {})).to(DEVICE),
        {key: x.to(DEVICE) for key, x in make_inputs().items()},
    )
    actual = gradients(ours := with_fp8(model), inputs)
    layers = {name for name, part in model.named_modules() if type(part).__name__ in ("Linear", "Conv1D")}
    repeated = {name for name in layers if any(map(str.isdigit, name.split(".")))}
    assert fp8_layers_of(ours) - {"cls.predictions.transform.dense"} == repeated
    assert ours.state_dict().keys() == model.state_dict().keys()
    yardstick = with_tensorwise_recipe(model, fp8_layers_of(ours))
    assert_as_accurate([actual], [gradients(yardstick, inputs)], [gradients(model, inputs)], chance=1.5)


@pytest.mark.host
def test_the_report_says_what_stays_without_fp8_and_why(monkeypatch, quickly):
    monkeypatch.setattr(api, "BREAK_EVEN", 12)

    def routed(self, x):
        chosen = self.router(x).softmax(-1).topk(2).values.sum(-1, keepdim=True)
        return x + self.c(F.silu(self.a(x)) * self.b(x)) * chosen + self.odd(x)[..., :32] + self.thin(x.sin()).sum()

    first = block(routed, router=nn.Linear(32, 48), odd=nn.Linear(32, 40), thin=nn.Linear(32, 16))
    layers = nn.Sequential(first, copy.deepcopy(first))
    head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64))
    model = with_fp8(
        nn.Sequential(collections.OrderedDict(first=nn.Linear(32, 32), layers=layers, head=head)).to(DEVICE)
    )
    model(randn(5, 32))
    assert fp8_layers_of(model) == {"head.1", *(f"layers.{index}.{name}" for index in "01" for name in "abc")}
    skipped = torchweld.acceleration_report(model).skipped
    reasons = {"layers.1.router": "router", "layers.0.odd": "multiples of 16", "layers.0.thin": "narrow"}
    reasons |= {"head.3": "output", "first": "outside"}
    assert [name for name, reason in reasons.items() if reason not in skipped[name]] == []


@pytest.mark.host
def test_a_card_without_fp8_warns_once_and_runs_as_without_the_flag(quickly):
    api.warn_once.cache_clear()
    model, x = stack(gated), randn(5, 32)
    with cards.standing_in(cards.KNOWN_CARDS[80]), warnings.catch_warnings(record=True, action="always") as said:
        ours = with_fp8(model)
        assert_same(results(ours, x), results(torchweld.accelerate(model), x))
    assert ["sm_89 or newer" in str(warning.message) for warning in said] == [True]
    assert "A100 has none" in torchweld.acceleration_report(ours).skipped["0.a"]


def with_dropout(self, x):
    total = x + F.dropout(self.c(F.dropout(F.gelu(self.a(x)), 0.3)), 0.3)
    return total + self.c(F.dropout(F.silu(self.b(self.norm(total))), 0.3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_gives_the_same_bits(reentrant, quickly):
    model, x = with_fp8(stack(with_dropout)), randn(9, 32)
    expected = results(model, x, autocast=True)
    outer = nn.Sequential(*model)
    outer.forward = lambda x: checkpoint(model, x, use_reentrant=reentrant)
    assert_same(results(outer, x, autocast=True), expected)


def kept(model):
    histories = (copies._HISTORIES.get(param, {}) for param in model.parameters())
    return [history.copies for some in histories for history in some.values() if history.copies]


def train(model, batches, micro_batches, build=lambda params: torch.optim.AdamW(params, 0.01, fused=True)):
    optimizer = build(model.parameters())
    for index, x in enumerate(batches, 1):
        model(x).sin().mean().backward()
        if index % micro_batches == 0:
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.kernels
def test_accumulation_keeps_copies_and_they_change_no_result(monkeypatch):
    model, batches = stack(gated, 1), randn(4, 5, 32)
    keeping, plain = with_fp8(model), with_fp8(model)
    train(keeping, batches, 2)
    assert len(kept(keeping)) == 2
    monkeypatch.setattr(copies, "_has_room", lambda *_: False)
    assert_same(list(keeping.parameters()), train(plain, batches, 2))
    assert kept(torchweld.decelerate(keeping)) == []


@pytest.mark.kernels
def test_one_forward_for_each_update_keeps_no_copies():
    train(model := with_fp8(stack(gated, 1)), randn(2, 5, 32), 1)
    assert kept(model) == []


def test_a_resumed_run_equals_an_unbroken_one(quickly):
    model, batches, sgd = stack(gated), randn(4, 5, 32), lambda params: torch.optim.SGD(params, 0.1)
    unbroken, first, resumed = (with_fp8(model) for _ in range(3))
    train(first, batches[:2], 1, sgd)
    resumed(100 * batches[0])
    resumed.load_state_dict(first.state_dict())
    assert_same(train(resumed, batches[2:], 1, sgd), train(unbroken, batches, 1, sgd))


@pytest.mark.gpu
def test_a_captured_step_that_accumulates_equals_the_loop():
    model, batches = stack(gated), randn(12, 5, 32)
    captured = with_fp8(model)
    optimizer = torchweld.optim.AdamW(captured.parameters(), 0.01)

    @torchweld.CapturedStep
    def step(x, update):
        captured(x).sin().mean().backward()
        if update:
            optimizer.step()
            optimizer.zero_grad()

    for index, x in enumerate(batches):
        step(x, index % 2 == 1)
    expected = train(with_fp8(model), batches, 2, lambda params: torchweld.optim.AdamW(params, 0.01))
    torch.testing.assert_close(list(captured.parameters()), expected)


def llama(**changes):
    pytest.importorskip("transformers")
    return randomized(ARCHITECTURES["Llama"][1](use_cache=False, **changes)).to(DEVICE)


def gradients(model, inputs, micro_batches=1):
    model.zero_grad()
    for _ in range(micro_batches):
        loss_of(model, inputs).backward()
    return torch.cat([param.grad.flatten() for param in model.parameters() if param.grad is not None])


def padded_text():
    return {name: x.to(DEVICE) for name, x in text().items()}


@pytest.mark.parametrize(
    "on_kernels", [False, *(pytest.param(name, marks=pytest.mark.full) for name in ("frozen", "all"))]
)
def test_layers_under_adapters_take_it(request, on_kernels):
    peft = pytest.importorskip("peft")
    if not on_kernels:
        request.getfixturevalue("quickly")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model, inputs = peft.get_peft_model(llama(num_hidden_layers=1, attention_bias=True), config), padded_text()
    if on_kernels == "all":
        model.requires_grad_()
    actual = gradients(ours := with_fp8(model), inputs)
    assert fp8_layers_of(ours) == {name for name, _ in model.named_modules() if name.endswith("base_layer")}
    assert len(kept(ours)) == 4 * (on_kernels == "frozen" or (not on_kernels and DEVICE.type == "cuda"))
    yardstick = with_tensorwise_recipe(model, fp8_layers_of(ours))
    assert_as_accurate([actual], [gradients(yardstick, inputs)], [gradients(model, inputs)], chance=1.5)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("option", ["fuse_loss", "pack", "graphs"])
@pytest.mark.filterwarnings("error:torchweld runs a layer")
def test_it_composes_with(option, quickly, captures):
    model, inputs = llama(), padded_text()
    ours, plain = torchweld.accelerate(copy.deepcopy(model), fp8=True, **{option: True}), with_fp8(model)
    for _ in range(3):
        actual, expected = gradients(ours, inputs, 2), gradients(plain, inputs, 2)
        # A last bit that differs can tip a rounding. Without padding, backward's scales differ too.
        assert (actual - expected).norm() <= (1e-5 if option == "graphs" else 0.15) * expected.norm()
        for twin in (ours, plain):
            twin.model.layers[0].mlp.up_proj.weight.data.mul_(1.5)
    assert len(fp8_layers_of(ours)) == 14


@pytest.mark.kernels
@pytest.mark.full
@on_ranks(2)
def test_ddp_and_fsdp2(group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "BREAK_EVEN", 0)
        model, x = stack(gated), randn(5, 32)
        model[0].c.weight.requires_grad_(False)
        expected = train(with_fp8(model), [x] * 4, 2, sgd := lambda params: torch.optim.SGD(params, 0.1))
        parallel = nn.parallel.DistributedDataParallel(with_fp8(model), process_group=group)
        torch.testing.assert_close(train(parallel, [x] * 4, 2, sgd), expected)
        sharded, before = with_fp8(model), len(copies._HISTORIES)
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh_of(group))
        torch.testing.assert_close(list(map(whole, train(sharded, [x] * 4, 2, sgd))), expected)
        assert len(copies._HISTORIES) <= before


@pytest.mark.host
def test_torchs_encoder_layer_and_ours_take_it(rewritten, quickly):
    sizes, x = (32, 2, 48, 0.0, "gelu"), randn(40, 2, 32)
    model = nn.Sequential(nn.TransformerEncoderLayer(*sizes, norm_first=True), torchweld.nn.TransformerLayer(*sizes))
    ours = with_fp8(randomized(model).to(DEVICE))
    actual, expected = (torch.cat([x.flatten() for x in results(one, x)["inputs"]]) for one in (ours, model))
    assert (actual - expected).norm() < 0.2 * expected.norm()
    assert fp8_layers_of(ours) == {"0.self_attn", "0.linear1", "0.linear2"}
    assert rewritten[0] == ["fp8_layers", "multi_head_context", "fp8_layers", "fp8_layers", "add_residual"]
    assert [ours[1].fp8, torchweld.decelerate(ours)[1].fp8] == [True, False]


def test_it_warns_where_no_kernels_run(monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    api.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="without FP8 where it runs no kernels"):
        with_fp8(stack(gated))(randn(5, 32))
