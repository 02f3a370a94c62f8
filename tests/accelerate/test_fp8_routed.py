"""`accelerate(model, fp8=True)` on mixtures of experts."""

import copy

import pytest
import torch
from fp8_support import assert_as_accurate, let_any_experts_take_fp8, narrow_fp8  # noqa: F401
from layer_support import counting_reads, kinds, left, ran
from rank_support import mesh_of, on_ranks, whole
from support import DEVICE, full, randn
from test_architectures import build
from test_experts import FAMILIES, converted_experts
from test_fp8_layers import gradients, kept, padded_text, with_fp8, with_tensorwise_recipe
from torch.distributed.fsdp import fully_shard

import torchweld
from torchweld._bench.tensorwise import fp8_layers_of
from torchweld._core.cards import card_of
from torchweld._ops.dense.experts import fp8_choice
from torchweld._ops.dense.fp8 import api

pytestmark = [
    pytest.mark.usefixtures("narrow_fp8", "quickly"),
    pytest.mark.skipif(card_of(DEVICE).capability != 90, reason="needs sm_90"),
]


@pytest.fixture(autouse=True)
def _only_the_experts(narrow_fp8, monkeypatch):  # noqa: F811
    """So that the routing, which would turn on the other layers' roundings, is the twin's."""
    monkeypatch.setattr(api, "BREAK_EVEN", 576)


def one_layer(name="Qwen3-MoE", **changes):
    changes |= {"num_hidden_layers": 1} if name != "Qwen3-Next" else {}
    return build(name, use_cache=False, first_k_dense_replace=0, **changes)


@pytest.mark.parametrize("name", [name if name == "GPT-OSS" else full(name) for name in FAMILIES])
def test_families_are_as_accurate_as_the_tensorwise_recipe(name):
    model, inputs = one_layer(name), padded_text()
    actual = gradients(ours := with_fp8(model), inputs)
    assert converted_experts(ours) == {"experts, FP8"}
    yardstick = with_tensorwise_recipe(model, fp8_layers_of(ours))
    assert_as_accurate([actual], [gradients(yardstick, inputs)], [gradients(model, inputs)], chance=1.5)


def test_each_call_takes_it_by_its_own_count_of_tokens_and_the_report_says_which(monkeypatch):
    monkeypatch.setattr(fp8_choice, "FEWEST_ROWS", 10)
    plain = one_layer().model.layers[0].mlp
    model = with_fp8(torch.nn.Sequential(plain))
    with counting_reads() as reads:
        for tokens in (7, 19, 20, 5, 300):
            x = randn(1, tokens, 32)
            is_exact = torch.allclose(model(x), plain(x), 1e-3, 1e-4)
            says_why_not = any("fewer than 10 tokens" in reason for reason in left(model))
            assert [is_exact, says_why_not, "FP8" not in kinds(model)] == [tokens < 20] * 3
    assert len(reads) == 3


def test_the_report_says_that_a_gate_of_the_models_own_does_not_take_it():
    plain = one_layer().model.layers[0].mlp
    plain.experts._apply_gate = lambda both: both[:, :16].sin() * both[:, 16:]
    (model := with_fp8(torch.nn.Sequential(plain)))(randn(1, 5, 32))
    assert any("a gate that the kernels lack" in reason for reason in left(model))


def test_our_own_layer_takes_it():
    model = with_fp8(torch.nn.Sequential(torchweld.nn.MixtureOfExperts(32, 16, 3, 2)))
    assert [model[0].experts.fp8, torchweld.decelerate(model)[0].experts.fp8] == [True, False]


@pytest.mark.full
@pytest.mark.parametrize("way", [pytest.param("replayed", marks=pytest.mark.gpu), "packed", "checkpointed"])
@pytest.mark.filterwarnings("error:torchweld runs a layer")
def test_it_composes(way, captures):
    model, inputs = one_layer(), padded_text()
    options = {"graphs": way == "replayed", "pack": way == "packed", "fuse_loss": way == "packed"}
    ours, plain = torchweld.accelerate(copy.deepcopy(model), fp8=True, **options), with_fp8(model)
    if way == "checkpointed":
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    for _ in range(3):
        actual, expected = gradients(ours, inputs, 2), gradients(plain, inputs, 2)
        # Without padding, backward's scales differ.
        assert (actual - expected).norm() <= (0.15 if way == "packed" else 1e-5) * expected.norm()
        for twin in (ours, plain):
            twin.model.layers[0].mlp.experts.down_proj.data.mul_(1.5)
    assert converted_experts(ours) == {"experts, FP8"}
    assert way == "checkpointed" or all(ran(ours, way))


@pytest.mark.full
@pytest.mark.kernels
@pytest.mark.parametrize("name", ["Mixtral", "GPT-OSS"])
def test_accumulation_keeps_copies_and_they_change_no_result(name, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "triton")
    model, inputs = with_fp8(one_layer(name)), padded_text()
    once = gradients(model, inputs)
    assert kept(model) == []
    torch.testing.assert_close(gradients(model, inputs, 2), 2 * once)
    assert len(kept(model)) == 2


@pytest.mark.full
@pytest.mark.kernels
@on_ranks(2, both_backends=False)
def test_with_fsdp2(group):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHWELD_BACKEND", "triton")
        let_any_experts_take_fp8(patch)
        model = one_layer()
        sharded, plain = with_fp8(model), with_fp8(model)
        for module in (*sharded.model.layers, sharded):
            fully_shard(module, mesh=mesh_of(group))
        for twin in (sharded, plain):
            twin(**padded_text()).loss.backward()
        assert converted_experts(sharded) == {"experts, FP8"}
        torch.testing.assert_close(*([whole(param.grad) for param in twin.parameters()] for twin in (sharded, plain)))
