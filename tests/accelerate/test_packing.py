"""`pack=True` gives the padded model's loss and gradients, or runs padded and says why."""

import copy

import pytest
import torch
import torch.nn.functional as F
from architectures import ARCHITECTURES, randomized
from layer_support import ran
from support import DEVICE, randn
from test_architectures import assert_same_gradients, build, each, on_device
from torch import nn

import torchweld

pytestmark = [pytest.mark.usefixtures("quickly"), pytest.mark.filterwarnings("error:torchweld runs a layer")]
MASKS = {
    "right": ["1111111111", "1111110000", "1100000000"],
    "left": ["0001111111", "1111111111", "0000000011"],
    "holes": ["1100111010", "1111111111", "1010100000"],
    "empty row": ["1111111000", "0000000000", "1111111111"],
    "one row": ["1111111000"],
}


def batch(rows):
    """No label is scored from a padded position, with or without a shift."""
    mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    tokens = torch.randint(3, 90, mask.shape, generator=torch.Generator().manual_seed(0))
    scored = mask.bool() & F.pad(mask, (1, 0), value=1)[:, :-1].bool()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~scored, -100)}


def twins(model, **options):
    return torchweld.accelerate(copy.deepcopy(model), pack=True, **options), model


PACKED = (
    "Llama", "Mistral", "Qwen3", "Gemma 2", "Gemma 3", "Phi-2", "Phi-3", "GLM-4", "GPT-2", "GPT-NeoX", "OPT", "OLMo 2",
    "Cohere", "Granite", "BERT", "RoBERTa", "DistilBERT", "ModernBERT",
)  # fmt: skip


@pytest.mark.parametrize("name", each(PACKED, ["Mistral", "BERT"]))
def test_any_padding(name):
    models = twins(build(name))
    for kind, rows in MASKS.items():
        if kind != "one row" or name in ("Llama", "BERT"):
            assert_same_gradients(models, batch(rows))
            assert ran(models[0], "packed") == [True, True], kind


@pytest.mark.parametrize("name", each(["Llama", "Gemma 2", "BERT"], ["Gemma 2"]))
def test_attention_that_is_written_out_with_or_without_a_soft_cap(name):
    models = twins(build(name, attn_implementation="eager", attn_logit_softcapping=0.5))
    assert_same_gradients(models, batch(MASKS["holes"]))
    assert all(ran(models[0], "packed"))


def test_results_have_the_usual_shapes_and_zeros_for_padding():
    models, inputs = twins(build("Llama")), on_device(batch(MASKS["right"]))
    ours, plain = (model(**inputs, output_hidden_states=True) for model in models)
    real = inputs["attention_mask"].bool()
    pairs = [*zip(ours.hidden_states[1:], plain.hidden_states[1:], strict=True)]
    pairs.append([out.past_key_values.layers[1].keys.transpose(1, 2) for out in (ours, plain)])
    for packed, padded in pairs:
        torch.testing.assert_close(packed[real], padded[real], rtol=1e-4, atol=1e-4)
        assert (packed.stride(), packed[~real].any()) == (padded.stride(), False)


def test_documents_that_a_collator_has_packed_stay_apart():
    inputs = {name: batch(["1111111111"])[name] for name in ("input_ids", "labels")}
    inputs |= {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0, 1]]), "use_cache": False}
    assert_same_gradients(models := twins(build("Llama")), inputs)
    assert all(ran(models[0], "packed"))


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_checkpointing_draws_the_same_masks(reentrant):
    model = build("BERT")
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.2
    models = twins(model)[0], twins(model)[0]
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for layer in models[1].bert.encoder.layer:
        layer.gradient_checkpointing = False
    assert_same_gradients(models, batch(MASKS["right"]))
    assert all(ran(models[0], "packed"))


@pytest.mark.parametrize(("name", "mask"), [("Llama", "left"), ("BERT", "right")])
def test_a_label_that_is_scored_from_padding_runs_padded(name, mask):
    inputs = batch(MASKS[mask])
    inputs["labels"] = inputs["input_ids"].masked_fill((inputs["attention_mask"] == 0) & (name == "Llama"), -100)
    models = twins(build(name))
    with pytest.warns(UserWarning, match="a label is scored from a padded position") as said:
        for _ in range(2):
            assert_same_gradients(models, inputs)
    assert (len(said), ran(models[0], "packed")) == (1, [False, False])
    assert "runs padded" in str(torchweld.acceleration_report(models[0]))


@pytest.mark.full
@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize(("mask", "packs"), [("right", True), ("left", False), ("empty row", False)])
def test_a_classifier_reads_the_first_position(mask, packs):
    import transformers

    models = twins(randomized(transformers.BertForSequenceClassification(build("BERT").config)).to(DEVICE))
    assert_same_gradients(models, batch(MASKS[mask]) | {"labels": torch.tensor([0, 1, 1])})
    assert ran(models[0], "packed") == [packs] * 2


def test_a_loss_of_the_users_that_takes_in_the_padding_raises():
    model, inputs = twins(build("BERT").bert)[0], on_device(batch(MASKS["right"]))
    hidden = model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
    with pytest.raises(RuntimeError, match="gradient at a padded position"):
        hidden.mean(1).sum().backward()
    hidden = model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
    (hidden * inputs["attention_mask"][..., None]).sin().sum().backward()


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.qkv, self.gain = mix, nn.Linear(16, 48), nn.Parameter(torch.ones(6, 16))

    def forward(self, x, mask):
        query, key, value = self.qkv(self.mix(self, x)).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


MIXES = {
    "nothing": (lambda self, x: x.flatten(0, 1).softmax(-1).view(x.shape), None),
    "a table by position": (
        lambda self, x: x * self.gain + torch.arange(6, device=x.device)[:, None] / x.shape[1],
        None,
    ),
    "mean": (lambda self, x: x - x.mean(1, keepdim=True), "its mean may mix"),
    "shift": (lambda self, x: x + F.pad(x, (0, 0, 1, -1)), "its pad may mix"),
    "first token": (lambda self, x: x + x[:, :1], "its getitem may mix"),
    "running sum": (lambda self, x: x.cumsum(1), "its cumsum may mix"),
    "reshape": (lambda self, x: x.reshape(2, 16, 6).mT, "its reshape may mix"),
    "norm over tokens": (lambda self, x: F.layer_norm(x, (6, 16)), "its norm may mix"),
}


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize(("mix", "reason"), MIXES.values(), ids=MIXES)
def test_a_layer_is_packed_only_if_nothing_but_attention_mixes_positions(mix, reason):
    models, input, grads = twins(randomized(Mixing(mix)).to(DEVICE)), randn(2, 6, 16), []
    real = torch.arange(6, device=DEVICE) < torch.tensor([[6], [3]], device=DEVICE)
    for model in models:
        model(input, real[:, None, None])[real].sin().sum().backward()
        grads.append([param.grad for param in model.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)
    assert ran(models[0], "packed") == [reason is None]
    assert reason is None or reason in torchweld.acceleration_report(models[0]).skipped[""]


def test_a_layer_with_no_finite_slope_at_zero():
    def unit_length(x):
        return x / x.square().sum(-1, keepdim=True).sqrt()

    class Normalizing(Mixing):
        def forward(self, x, mask):
            return unit_length(super().forward(x, mask))

    models = twins(randomized(Normalizing(lambda self, x: unit_length(x * self.gain))).to(DEVICE))
    input, real = randn(2, 6, 16), torch.arange(6, device=DEVICE) < torch.tensor([[6], [3]], device=DEVICE)
    for model in models:
        model(input, real[:, None, None])[real].sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models), rtol=1e-4, atol=1e-5)
    assert ran(models[0], "packed") == [True]


@pytest.mark.parametrize("mask", [torch.eye(6, dtype=torch.bool) | (torch.arange(6) == 0), -torch.rand(6, 6).triu(1)])
def test_a_mask_that_is_not_one_run_of_keys_or_is_a_bias_runs_padded(mask):
    models, input = twins(randomized(Mixing(lambda self, x: x)).to(DEVICE)), randn(2, 6, 16)
    with pytest.warns(UserWarning, match="one run of real keys"):
        torch.testing.assert_close(*(model(input, mask.to(DEVICE)) for model in models), rtol=1e-4, atol=1e-5)


@pytest.mark.full
@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("name", ["BART", "T5", "Mixtral", "DeepSeek-V3", "Falcon"])
def test_other_models_stay_right(name):
    inputs = ARCHITECTURES[name][2]()
    assert_same_gradients(twins(build(name)), inputs)
