"""transformers' experts convert by what they compute, whichever implementation the model asks for."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from architectures import text
from layer_support import assert_agree, assert_as_accurate, counting_reads, kinds, left, ran, twins
from rank_support import mesh_of, on_ranks, whole
from support import DEVICE, HALF, OperatorCalls, full, no_sync, randn
from test_architectures import assert_same_gradients, build, gradients
from test_packing import MASKS, batch
from torch.distributed.fsdp import fully_shard

import torchweld
from torchweld._core.backend import requested_backend

transformers = pytest.importorskip("transformers")
moe = pytest.importorskip("transformers.integrations.moe")
pytestmark = pytest.mark.usefixtures("quickly")
FAMILIES = ["Mixtral", "Qwen3-MoE", "Qwen3-Next", "DeepSeek-V3", "GLM-4-MoE", "GPT-OSS", "OLMoE"]


def converted_experts(model):
    report = torchweld.acceleration_report(model)
    names = [name for name, module in model.named_modules() if hasattr(module, "is_transposed")]
    return {report.fused.get(name) for name in names}


def loop(self, input, experts, weights):
    out = torch.zeros_like(input)
    for expert in range(self.num_experts):
        token, choice = torch.where(experts == expert)
        if len(token):
            first, second = (self.gate_up_proj if self.has_gate else self.up_proj)[expert], self.down_proj[expert]
            projected = input[token] @ (first if self.is_transposed else first.T)
            hidden = self._apply_gate(projected) if self.has_gate else self.act_fn(projected)
            rows = hidden @ (second if self.is_transposed else second.T)
            out.index_add_(0, token, (rows * weights[token, choice, None]).to(out.dtype))
    return out


def unseen(gate=None, forward=loop, implementation="grouped_mm", **layout):
    """Three experts from 8 features to 4 and back."""

    def init(self, config):
        torch.nn.Module.__init__(self)
        self.num_experts, self.act_fn, self.limit = 3, torch.nn.GELU(), 0.7
        first = ("gate_up_proj", 8) if layout.get("has_gate", True) else ("up_proj", 4)
        for name, shape in ((first[0], (first[1], 8)), ("down_proj", (8, 4))):
            setattr(self, name, torch.nn.Parameter(randn(3, *shape[:: -1 if layout.get("is_transposed") else 1]) / 2))

    members = {"__init__": init, "forward": forward} | ({"_apply_gate": gate} if gate else {})
    kind = moe.use_experts_implementation(type("Unseen", (torch.nn.Module,), members), **layout)
    return kind(transformers.PreTrainedConfig(experts_implementation=implementation))


def routed(tokens=7):
    return randn(tokens, 8), torch.randint(3, (tokens, 2), device=DEVICE), randn(tokens, 2)


@pytest.mark.filterwarnings("error:torchweld runs a layer.*moe")
@pytest.mark.parametrize(
    ("name", "implementation"),
    [("GPT-OSS", "eager"), *(full(name, None) for name in FAMILIES)],
)
def test_families(name, implementation):
    options = {"swiglu_limit": 0.5} if name == "GPT-OSS" else {}
    models = twins(build(name, experts_implementation=implementation, **options))
    assert_same_gradients(models, text())
    assert converted_experts(models[0]) == {"experts"}


@pytest.mark.full
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["Qwen3-MoE", "GPT-OSS"])
def test_the_auxiliary_loss_and_checkpointing_on_the_kernels(name, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "triton")
    models = twins(build(name, num_hidden_layers=1, output_router_logits=True, router_aux_loss_coef=1.0))
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    with OperatorCalls() as seen:
        assert_same_gradients(models, text())
    assert converted_experts(models[0]) == {"experts"}
    assert torch.ops.torchweld.routed_gate_backward.default in seen.calls


@pytest.mark.parametrize("name", [full("Qwen3-MoE"), full("Mixtral"), "GLM-4-MoE"])
def test_packed_layers_route_only_the_real_tokens(name):
    plain = build(name, first_k_dense_replace=0)
    model = torchweld.accelerate(copy.deepcopy(plain), pack=True, fuse_loss=True)
    assert_same_gradients((model, plain), batch(MASKS["holes"]))
    assert converted_experts(model) == {"experts"}
    assert all(ran(model, "packed")), left(model)


@pytest.mark.gpu
@pytest.mark.parametrize("pack", [False, True])
def test_replayed_layers_follow_each_batchs_routing(pack):
    plain = build("Qwen3-MoE", experts_implementation="eager")
    model = torchweld.accelerate(copy.deepcopy(plain), graphs=True, pack=pack, fuse_loss=True)
    inputs = batch(MASKS["right"])
    for _ in range(5):
        inputs["input_ids"] = torch.randint_like(inputs["input_ids"], 3, 90)
        assert_same_gradients((model, plain), inputs)
    assert all(ran(model, "replayed")), left(model)


def halves(projected):
    return projected.chunk(2, -1)


def clamped(self, projected):
    gate, up = halves(projected)
    return F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def in_fp32(self, projected):
    gate, up = projected[:, 0::2].float(), projected[:, 1::2].float()
    return (gate * torch.sigmoid(1.3 * gate) * (2 + up)).to(projected.dtype)


KNOWN_GATES = {"default": None, "clamped": clamped, "in fp32": in_fp32}
OTHER_GATES = {
    "up first": lambda self, both: F.silu(halves(both)[1]) * halves(both)[0],
    "detached": lambda self, both: F.silu(halves(both)[0]) * halves(both)[1].detach(),
    "only up clamped": lambda self, both: F.silu(halves(both)[0]) * halves(both)[1].clamp(-0.7, 0.7),
    "clamped afterwards": lambda self, both: (F.silu(halves(both)[0]) * halves(both)[1]).clamp(max=1e6),
    "in place": lambda self, both: F.silu(both[:, :4].clone().clamp_(max=0.7)) * both[:, 4:],
}


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("gate", [*KNOWN_GATES, *OTHER_GATES])
def test_a_gate_is_fused_only_if_it_is_the_kernels(gate):
    models = twins(unseen((KNOWN_GATES | OTHER_GATES)[gate], is_transposed=gate == "clamped"))
    assert_agree(models, *routed())
    assert ("experts" if gate in KNOWN_GATES else "experts' products") in kinds(models[0])


def test_experts_with_no_gate_get_the_grouped_products():
    models = twins(unseen(has_gate=False, implementation="eager"))
    assert_agree(models, *routed())
    assert "experts' products" in kinds(models[0])


def test_a_new_limit_gate_or_length_takes_effect():
    models = twins(unseen(clamped))
    assert_agree(models, *routed())
    for change in ({"limit": 0.2}, {"_apply_gate": lambda both: both[:, :4].relu() * both[:, 4:]}):
        for model in models:
            vars(model).update(change)
        assert_agree(models, *routed(9))
        assert kinds(models[0]) == {"experts"}
    with counting_reads() as reads:
        assert_agree(models, *routed(12))
    assert not reads


OTHER_LOOPS = {
    "scaled": lambda self, *inputs: loop(self, *inputs) * 1.01,
    "clamped far out": lambda self, *inputs: loop(self, *inputs).clamp(max=100),
    "weights detached": lambda self, input, experts, weights: loop(self, input, experts, weights.detach()),
    "dropout": lambda self, *inputs: F.dropout(loop(self, *inputs), 0.1, self.training),
}


@pytest.mark.filterwarnings("ignore:torchweld runs a layer")
@pytest.mark.parametrize("forward", OTHER_LOOPS)
def test_a_loop_that_computes_something_else_runs_as_written(forward):
    models = [model.train() for model in twins(unseen(forward=OTHER_LOOPS[forward], implementation="eager").eval())]
    assert_agree(models, *routed())
    assert not kinds(models[0]) and left(models[0])


@pytest.mark.filterwarnings("ignore:torchweld runs a layer")
def test_a_loop_whose_settings_change_runs_as_written():
    plain = unseen(forward=lambda self, *inputs: loop(self, *inputs) * self.limit, implementation="eager")
    plain.limit = 1.0
    models = twins(plain)
    assert_agree(models, *routed())
    assert kinds(models[0]) == {"experts"}
    models[0].limit = plain.limit = 2.0
    assert_agree(models, *routed())


def test_an_implementation_of_the_users_still_runs(monkeypatch):
    models = twins(unseen())
    assert_agree(models, *routed())
    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._local_mapping, "grouped_mm", lambda self, input, *_: 2 * input)
    assert_agree(models, *routed())


def test_an_input_that_is_overwritten_later_keeps_its_gradients(backend):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = unseen()

        def forward(self, input, experts, weights):
            hidden = input * 2
            kept = hidden[:, :1]
            hidden += self.experts(hidden, experts, weights)
            return hidden + kept

    models = twins(Block())
    assert_agree(models, *routed())
    assert kinds(models[0]) == {"experts"}


def test_autocast_keeps_the_dtypes():
    assert_as_accurate(twins(unseen(implementation="eager")), *routed(100))


def test_the_config_is_saved_copied_and_restored_as_it_was(tmp_path):
    model = build("Mixtral", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "before")
    torchweld.accelerate(model).save_pretrained(tmp_path / "after")
    assert len({(tmp_path / name / "config.json").read_text() for name in ("before", "after")}) == 1
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        experts = twin.model.layers[0].mlp.experts
        twin.set_experts_implementation("eager")
        assert experts.config._experts_implementation == "eager" != model.config._experts_implementation
        experts(randn(3, 32), *routed(3)[1:])
        assert kinds(experts) == {"experts"}
        assert torchweld.decelerate(twin).config is experts.config


def test_the_users_own_compile_gets_transformers_code():
    graphs, models = [], twins(unseen(implementation="batched_mm"))
    compiled = torch.compile(models[0], backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    inputs = routed()
    torch.testing.assert_close(compiled(*inputs), models[1](*inputs))
    assert "bmm" in graphs[0]


@pytest.mark.full
@pytest.mark.kernels
@on_ranks(2)
def test_with_fsdp2_and_the_fused_loss(group):
    plain = build("Qwen3-MoE", num_hidden_layers=1)
    model = torchweld.accelerate(copy.deepcopy(plain), fuse_loss=True)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(group))
    ours = {name: whole(value) for name, value in gradients(model, text()).items()}
    torch.testing.assert_close(ours, gradients(plain, text()), rtol=2e-4, atol=2e-5)
    assert converted_experts(model) == {"experts" if requested_backend() == "triton" else None}


@pytest.mark.gpu
def test_a_converted_loop_never_waits_for_the_gpu():
    model, (input, experts, weights) = torchweld.accelerate(unseen(implementation="eager").to(HALF)), routed()
    model(input.to(HALF), experts, weights).sum().backward()
    with no_sync():
        model(input.to(HALF), experts, weights).sum().backward()
    assert kinds(model) == {"experts"}
