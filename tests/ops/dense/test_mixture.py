"""What is particular to the experts: every kind of routing, bad ids, what backward keeps, and the layer."""

import pytest
import torch
from support import DEVICE, HALF, assert_same, capture, maker, randn, run_python, saved_tensors

from torchweld import functional, nn
from torchweld._bench.accuracy import check_case, evaluate
from torchweld._bench.cases import CASES
from torchweld._core.cards import card_of, standing_in
from torchweld._core.case import map_tensors

ROUTED, CLAMPED, GROUPED = (CASES[name] for name in ("routed_mlp", "routed_mlp-clamped", "grouped_linear"))
ROUTINGS = {
    "one expert": [[1, 3]],
    "one expert twice": [[2, 2]],
    "no expert": [[3, 3]],
    "the middle one empty": [[0, 2], [2, 3]],
}


def inputs_of(case, rows=None):
    first, *rest = case.shapes[-1]
    return case.inputs(maker(HALF), rows or first, *rest)


@pytest.mark.combinations
@pytest.mark.parametrize("routing", ROUTINGS)
def test_any_routing(routing, backend, poison):
    ids = torch.tensor(ROUTINGS[routing], device=DEVICE)
    results = check_case(ROUTED, inputs_of(ROUTED, 130) | {"experts": ids.repeat(130 // len(ids), 1)})
    unused = [expert for expert in range(3) if expert not in ids]
    assert not results["gradient of gate_up_weight"][unused].any()


def test_a_choice_of_no_expert_ignores_even_an_infinite_weight(backend):
    inputs = CLAMPED.inputs(maker(HALF), *CLAMPED.shapes[0])
    expected, upstream = evaluate(CLAMPED.ours, inputs)
    inputs["weights"].data[inputs["experts"] == 3] = torch.inf
    assert_same(evaluate(CLAMPED.ours, inputs, upstream)[0], expected)


@pytest.mark.kernels
def test_a_nan_stays_with_its_token_and_its_experts():
    inputs = inputs_of(ROUTED, 40)
    inputs["experts"][0], inputs["input"].data[0] = 1, torch.nan
    results, _ = evaluate(ROUTED.ours, inputs)
    assert results["output 0"].isnan().any(1).tolist() == [True] + [False] * 39
    assert results["gradient of down_weight"].isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.kernels
def test_several_programs_share_the_tiles():
    inputs = inputs_of(ROUTED, 150)
    expected, upstream = evaluate(ROUTED.ours, inputs)
    with standing_in(card_of(DEVICE)._replace(multiprocessors=4)):
        assert_same(evaluate(ROUTED.ours, inputs, upstream)[0], expected)


@pytest.mark.full
@pytest.mark.kernels
@pytest.mark.parametrize("case", [ROUTED, CLAMPED], ids=["halves", "interleaved"])
def test_weights_in_the_other_order_get_gradients_in_that_order(case, poison):
    inputs = inputs_of(case, 40)
    weights = {name: inputs[name] for name in ("gate_up_weight", "down_weight")}
    weights = map_tensors(lambda weight: weight.mT.contiguous().mT, weights)
    results = check_case(case, inputs | weights)
    assert all(results[f"gradient of {name}"].stride() == weight.stride() for name, weight in weights.items())


@pytest.mark.full
@pytest.mark.kernels
def test_many_experts_and_leading_dimensions():
    inputs = ROUTED.inputs(maker(HALF), 12, 35, 19, 35, 2)
    expected = check_case(ROUTED, inputs)["output 0"]
    batched = {name: inputs[name].unflatten(0, (3, 4)) for name in ("input", "experts", "weights")}
    assert_same(ROUTED.ours(**inputs | batched), expected.unflatten(0, (3, 4)))


@pytest.mark.full
@pytest.mark.kernels
def test_large_tiles_with_a_sum_of_one_step(poison):
    check_case(GROUPED, GROUPED.inputs(maker(HALF), 300, 32, 264, 3))


@pytest.mark.full
@pytest.mark.kernels
def test_large_tiles_give_fp32_weights_an_unrounded_gradient(poison):
    wide = map_tensors(lambda one: one.float() if one.is_floating_point() else one, inputs_of(GROUPED))
    upstream = [randn(400, 264, dtype=HALF)]
    expected, _ = evaluate(GROUPED.oracle, wide, upstream)
    with torch.autocast(DEVICE.type, HALF):
        results, _ = evaluate(GROUPED.ours, wide, upstream)
    torch.testing.assert_close(results["gradient of weight"], expected["gradient of weight"], rtol=1e-4, atol=1e-4)


@pytest.mark.kernels
def test_backward_keeps_no_copy_of_the_input_for_each_choice():
    inputs = ROUTED.inputs(maker(HALF), 23, 35, 19, 3, 2)
    with saved_tensors() as saved:
        ROUTED.ours(**inputs)
    given = [tensor.data_ptr() for tensor in inputs.values()]
    kept = [tensor for tensor in saved if tensor.dtype == HALF and tensor.data_ptr() not in given]
    assert sum(tensor.numel() for tensor in kept) == 23 * 2 * 3 * 19


@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1])
def test_a_bad_id_raises_on_a_cpu(bad, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    inputs = map_tensors(torch.Tensor.cpu, inputs_of(ROUTED, 5))
    inputs["experts"][3, 1] = bad
    with pytest.raises(IndexError, match="ids from 0 to 3"):
        ROUTED.ours(**inputs)


@pytest.mark.parametrize("offsets", [[-1, 2, 3], [2, 1, 3], [1, 2, 6]])
def test_bad_offsets_raise_on_a_cpu(offsets, monkeypatch):
    monkeypatch.setenv("TORCHWELD_BACKEND", "torch")
    with pytest.raises(ValueError, match="offsets must rise"):
        functional.grouped_linear(torch.ones(5, 2), torch.ones(3, 2, 2), torch.tensor(offsets))


@pytest.mark.gpu
def test_a_bad_id_trips_an_assert_on_a_gpu():
    result = run_python(
        "-c",
        "import torch, torchweld; layer = torchweld.nn.MixtureOfExperts(8, 4, 3, 2, device='cuda'); "
        "x = torch.ones(1, 8, device='cuda'); layer.experts(x, x[:, :2].long() * 4, x[:, :2]).cpu()",
    )
    assert result.returncode and "an expert id is out of bounds" in result.stdout + result.stderr


@pytest.mark.parametrize(
    "options", [{"activation": "swish"}, {"alpha": 0.0}, {"limit": -1.0}, {"up_offset": torch.nan}], ids=str
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        ROUTED.ours(**inputs_of(ROUTED, 2), **options)


@pytest.mark.gpu
def test_a_replay_follows_new_routing():
    inputs = inputs_of(ROUTED)
    graph, out = capture(lambda: ROUTED.ours(**inputs).detach())
    inputs["experts"].fill_(1)
    graph.replay()
    assert_same(out, ROUTED.ours(**inputs).detach())


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_a_group_past_2_31_elements():
    inputs, rows = inputs_of(GROUPED), 2**31 // 136 + 1000
    expected, (upstream,) = evaluate(GROUPED.ours, inputs | {"offsets": inputs["offsets"].new_tensor([0, 0, 400])})
    large, grad = (torch.zeros(rows, width, dtype=HALF, device=DEVICE) for width in (136, 264))
    large[-400:], grad[-400:] = inputs["input"].detach(), upstream
    moved = {"input": large.requires_grad_(), "offsets": inputs["offsets"].new_tensor([0, rows - 400, rows])}
    results, _ = evaluate(GROUPED.ours, inputs | moved, [grad])
    assert_same({name: results[name][-len(value) :] for name, value in expected.items()}, expected)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_layer_is_transformers_block_with_its_balancing_loss(normalize, backend):
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    sizes = {"hidden_size": 35, "moe_intermediate_size": 19, "num_experts": 3, "num_experts_per_tok": 2}
    block = qwen.Qwen3MoeSparseMoeBlock(qwen.Qwen3MoeConfig(**sizes, norm_topk_prob=normalize)).to(DEVICE)
    layer = nn.MixtureOfExperts(*sizes.values(), normalize=normalize, balance_loss=True, device=DEVICE)
    block.load_state_dict(layer.state_dict())
    input = randn(2, 5, 35)
    results = [layer(input), (block(input), qwen.load_balancing_loss_func((block.gate(input)[0],), 3, 2))]
    torch.testing.assert_close(*results)
    for out, loss in results:
        (out.sin().sum() + loss).backward()
    torch.testing.assert_close(*({name: one.grad for name, one in part.named_parameters()} for part in (layer, block)))
