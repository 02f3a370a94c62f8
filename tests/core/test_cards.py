"""Cards other than the one at hand, and torch's global settings."""

import contextlib
import json
import tomllib
import warnings
from unittest import mock

import pytest
import torch
from support import DEVICE, HALF, ROOT, OperatorCalls, maker, randn, run_python, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case
from torchweld._bench.cases import CASES
from torchweld._core import backend, products
from torchweld._core.cards import KNOWN_CARDS, Card, standing_in
from torchweld._recipes import bert
from torchweld._recipes.recipe import Options

T4, AMD, P100 = KNOWN_CARDS[75], Card("MI300X", 94, 65536, 304, is_rocm=True), Card("P100", 60, 49152, 56)
_MULTIPLYING_OPS = "block_sparse", "dot_", "varlen", "ranged", "lora", "routed", "grouped"
MULTIPLYING = [name for name in CASES if name.startswith(_MULTIPLYING_OPS) or name == "lstm"]
GPU = torch.device("cuda")


@pytest.fixture(autouse=True)
def _unwarned():
    backend._has_fast_dot_or_warn.cache_clear()
    backend._triton_runs_or_warn.cache_clear()
    yield
    backend._triton_runs_or_warn.cache_clear()


@contextlib.contextmanager
def accumulating_in_fp16():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:torchweld runs")
@pytest.mark.parametrize("name", [name for name in MULTIPLYING if "dropout" not in name])
def test_below_sm_80_no_kernel_multiplies_matrices(name, monkeypatch):
    from torchweld._core.launch import Kernel

    launch = Kernel.__call__

    def checked(kernel, *arguments, **constants):
        assert "PRECISION" not in constants, kernel.name
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(Kernel, "__call__", checked)
    with standing_in(T4):
        check_case(CASES[name], CASES[name].inputs(maker(torch.float16), *CASES[name].shapes[0]))


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:torchweld runs")
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_attention_on_sdpa_takes_empty_sequences_and_spare_tokens(is_causal, in_graph):
    tensors = randn(9, 4, 8, grad=True), randn(8, 2, 8, grad=True), randn(8, 2, 8, grad=True)
    tensors[1].data[-1] = tensors[2].data[-1] = torch.nan
    bounds = [torch.tensor(ends, device=DEVICE) for ends in ([0, 3, 3, 5, 8], [0, 2, 4, 4, 7])]

    def attend():
        return with_gradients(functional.varlen_attention(*tensors, *bounds, is_causal=is_causal), *tensors)

    with backend.forcing_reference():
        expected = attend()
    with standing_in(T4), mock.patch("torch.compiler.is_compiling", return_value=in_graph):
        torch.testing.assert_close(attend(), expected)


@pytest.mark.kernels
def test_an_older_card_is_told_once_and_keeps_the_other_kernels():
    layer = nn.TransformerLayer(32, 2, 8, device=DEVICE, dtype=torch.float16)
    with standing_in(T4), OperatorCalls() as seen, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        layer(layer(randn(2, 1, 32, dtype=torch.float16)))
    assert [str(entry.message) for entry in warned if "torchweld" in str(entry.message)] == [
        "torchweld runs attention on torch's ops: its kernels need sm_80, and the T4 is sm_75"
    ]
    names = " ".join(map(str, seen.calls))
    assert "norm" in names and "attention" not in names


@pytest.mark.parametrize(("card", "reason"), [(AMD, "never run on an AMD GPU"), (P100, "needs sm_70")])
def test_a_card_without_kernels_is_told_why(card, reason, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "auto")
    with standing_in(card), pytest.warns(RuntimeWarning, match=reason):
        assert not backend._kernels_run_on(True, GPU)


def test_triton_is_left_to_torch_whose_rocm_build_brings_its_own():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert not [requirement for requirement in requirements if "triton" in requirement]


def test_an_fp32_result_is_asked_for_only_where_torch_allows_it():
    def allowed(card):
        with standing_in(card):
            return [products._takes_out_dtype(GPU, dtype) for dtype in (torch.float16, torch.bfloat16)]

    assert [allowed(card) for card in (KNOWN_CARDS[80], T4, AMD)] == [[True, True], [True, False], [False, False]]
    with accumulating_in_fp16():
        assert allowed(KNOWN_CARDS[80]) == [False, True]


@pytest.mark.gpu
def test_fp16_accumulation():
    input, weight, labels = randn(8, 16, grad=True), randn(4, 16, grad=True), torch.arange(8, device=DEVICE) % 4

    def gradients():
        main_grad = torch.ones_like(weight)
        with torch.autocast("cuda", torch.float16):
            loss = functional.linear_cross_entropy(input, weight, labels) + functional.linear(input, weight).mean()
            loss = loss + functional.linear(input, weight, main_grad=main_grad).mean()
        return main_grad, *torch.autograd.grad(loss, (input, weight))

    expected = gradients()
    with accumulating_in_fp16():
        torch.testing.assert_close(gradients(), expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("relu", [False, True])
def test_the_flop_counter_counts_every_dense_product(relu, backend):
    input, weight, bias = (randn(*shape, dtype=HALF, grad=True) for shape in [(8, 16), (4, 16), (4,)])
    main_grad = torch.ones_like(weight, dtype=torch.float32)
    with FlopCounterMode(display=False) as counter:
        if relu:
            functional.mlp(input, [weight], [bias], activate_last=True).sum().backward()
        else:
            functional.linear(input, weight, bias, main_grad=main_grad).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 8 * 16 * 4
    torch.testing.assert_close(main_grad, torch.ones_like(main_grad) + (0 if relu else input.float().sum(0)))


@pytest.mark.kernels
def test_attention_obeys_a_request_for_torchs_math_kernel():
    attention, input = nn.MultiheadAttention(32, 2, 0.1, device=DEVICE, dtype=HALF), randn(2, 1, 32, dtype=HALF)
    with sdpa_kernel(SDPBackend.MATH), OperatorCalls() as seen:
        attention(input, input, input, need_weights=False)
    assert "attention" not in " ".join(map(str, seen.calls))


@pytest.mark.parametrize("fused", [True, False])
def test_bert_scales_its_loss_below_sm_80_and_resumes_on_any_card(fused, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    recipe = bert.BertRecipe(Options("tiny", batch=2), torch.device("cpu"))
    plain, batch = recipe.learner(fused), next(recipe.batches(1))
    with standing_in(T4):
        scaled = recipe.learner(fused)
    for learner in (plain, scaled):
        learner.train_step(batch, 1)
    assert scaled.state_dict()["trainers"][1]["scale"] > 1
    torch.testing.assert_close(scaled.state_dict()["trainers"][0]["state"], plain.state_dict()["trainers"][0]["state"])
    plain.load_state_dict(scaled.state_dict())
    scaled.load_state_dict(plain.state_dict())


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("capability", "recipe"), [(75, "bert"), (70, "dlrm"), (75, "sparse-lm")])
def test_recipes_train_when_held_to_an_older_card(capability, recipe, tmp_path):
    arguments = "train", recipe, "--size", "tiny", "--steps", 100, "--metrics", tmp_path / "log.jsonl"
    result = run_python(ROOT / "tests" / "other_cards.py", capability, "torchweld", *arguments)
    assert result.returncode == 0, result.stderr[-3000:]
    losses = [json.loads(line)["loss"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert sum(losses[-10:]) < sum(losses[:10])
