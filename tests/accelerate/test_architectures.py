"""Converted models of many architectures give the results of their unconverted twins, and little is left to torch."""

import copy
import warnings

import pytest
import torch
from architectures import ARCHITECTURES, loss_of, randomized, text
from layer_support import counting_reads, kinds, ran, twins
from support import DEVICE, HALF, ROOT

import torchweld

for library in ("transformers", "timm", "torchvision"):
    pytest.importorskip(library)

pytestmark = [pytest.mark.usefixtures("quickly"), pytest.mark.filterwarnings("error:torchweld runs a layer")]
QUICK = ("Llama", "Phi-3", "BERT", "OPT", "ViT (timm)", "MobileNetV3")
# Their layers leave nothing to torch but products, convolutions and attention.
WHOLE = (
    "Llama", "Mistral", "Qwen2", "Qwen3", "Gemma 3", "Phi-2", "Phi-3", "GLM-4", "GPT-2", "GPT-NeoX", "OPT", "Falcon",
    "StarCoder2", "OLMo 2", "Cohere", "Granite", "Nemotron", "BERT", "RoBERTa", "DistilBERT", "ModernBERT", "BART",
    "Whisper", "CLIP", "ViT", "DINOv2", "ViT (timm)", "Darknet", "MobileNetV2",
)  # fmt: skip
PACKED = (
    "Llama", "Mistral", "Qwen2", "Qwen3", "Gemma 2", "Gemma 3", "Phi-2", "Phi-3", "GLM-4", "GPT-2", "GPT-NeoX", "OPT",
    "Falcon", "StarCoder2", "OLMo 2", "Cohere", "Granite", "Nemotron", "BERT", "RoBERTa", "DistilBERT", "ModernBERT",
)  # fmt: skip
_UNCOVERED = "no pattern covers its "


@pytest.fixture
def record(request):
    """Notes an architecture's cells for `architecture_table.py`."""
    return lambda name, cells: request.node.user_properties.extend(({"Architecture": name} | cells).items())


def each(names, quick=QUICK):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def build(name, **changes):
    return randomized(ARCHITECTURES[name][1](**changes)).to(DEVICE)


def on_device(inputs):
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in inputs.items()}


def gradients(model, inputs, autocast=False):
    model.zero_grad()
    torch.manual_seed(0)
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        loss = loss_of(model, on_device(inputs))
    loss.backward()
    return {
        "loss": loss.detach(),
        **{name: param.grad for name, param in model.named_parameters() if param.grad is not None},
    }


def assert_same_gradients(models, inputs):
    ours, expected = (gradients(model, inputs) for model in models)
    assert ours.keys() == expected.keys()
    # Some gradients, such as that of a key's bias, are zero but for rounding.
    noise = 1e-6 * torch.stack([value.norm() for value in expected.values()]).norm()
    for name, value in expected.items():
        assert torch.dist(ours[name], value) <= 2e-4 * value.norm() + noise, name


@pytest.mark.parametrize("name", each(ARCHITECTURES))
def test_loss_and_gradients_equal_the_twins(name, record):
    models = twins(build(name))
    assert_same_gradients(models, ARCHITECTURES[name][2]())
    torch.testing.assert_close(*(dict(model.named_buffers()) for model in models), rtol=1e-4, atol=1e-4)
    report = torchweld.acceleration_report(models[0])
    assert kinds(models[0])
    layers = [path for path, kind in report.fused.items() if path.rpartition(".")[2].isdigit()]
    inside = tuple(layers)
    if name in WHOLE:
        assert not [path for path in (*report.left, *report.skipped) if path.startswith(inside)]
    left = {op for path, ops in report.left.items() if path.startswith(inside) for op in ops.split(", ")}
    for path, reason in report.skipped.items():
        if path.startswith(inside) and reason.startswith(_UNCOVERED):
            left |= set(reason.removeprefix(_UNCOVERED).split(", "))
    record(name, {"From": ARCHITECTURES[name][0], "Left to torch in its layers": ", ".join(sorted(left)) or "Nothing"})


@pytest.mark.usefixtures("captures", "quietly")
@pytest.mark.parametrize("name", each(ARCHITECTURES, ["Llama"]))
def test_packed_and_replayed_they_equal_the_twins(name, record):
    plain = build(name)
    models = torchweld.accelerate(copy.deepcopy(plain), pack=True, graphs=True), plain
    for _ in range(2):
        assert_same_gradients(models, ARCHITECTURES[name][2]())
    torch.testing.assert_close(*(dict(model.named_buffers()) for model in models), rtol=1e-4, atol=1e-4)
    layers = {way.title(): ran(models[0], way) for way in ("packed", "replayed")}
    if name in ("Llama", "BERT", "T5", "ViT (timm)", "ConvNeXt", "DeiT III", "ResNet"):
        assert all(layers["Replayed"])
    record(name, {way: "No" if not any(did) else "Yes" if all(did) else "Some layers" for way, did in layers.items()})


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("name", each(PACKED, ["GPT-2"]))
def test_other_lengths_are_packed_and_replayed_too(name):
    waits = name == "Falcon"  # It indexes by a list.
    if waits:
        warnings.filterwarnings("ignore", "torchweld runs a layer uncaptured")
    plain = build(name)
    models = torchweld.accelerate(copy.deepcopy(plain), pack=True, graphs=True), plain
    for length in (7, 9, 12):
        assert_same_gradients(models, text(length))
        assert all(ran(models[0], "packed"))
        assert all(ran(models[0], "replayed")) or waits


def test_the_first_padded_batch_is_packed_after_whole_ones_of_other_sizes():
    plain = build("Llama", num_hidden_layers=1)
    models = torchweld.accelerate(copy.deepcopy(plain), pack=True), plain
    for count in (4, 3):
        models[0](torch.ones(count, 7, dtype=torch.long, device=DEVICE))
    assert_same_gradients(models, text())
    assert all(ran(models[0], "packed"))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name", each(["BERT", "Llama", "GPT-2", "T5 v1.1", "Gemma 3", "DeiT III", "ConvNeXt"], ["BERT"])
)
def test_in_16_bits_it_is_as_accurate_as_the_twin(name, autocast):
    models, inputs = twins(build(name)), ARCHITECTURES[name][2]()
    if name == "DeiT III" and not autocast:
        pytest.skip("drop path draws other masks in 16 bits")
    exact = gradients(models[1], inputs)
    if not autocast:
        models = [model.to(HALF) for model in models]
        inputs = {key: value.to(HALF) if value.is_floating_point() else value for key, value in inputs.items()}
    found = [gradients(model, inputs, autocast) for model in models]
    errors = [sum((grads[key] - value).square().sum() for key, value in exact.items()).sqrt() for grads in found]
    assert errors[0] <= 2 * errors[1]
    assert [value.dtype for value in found[0].values()] == [value.dtype for value in found[1].values()]


@pytest.mark.parametrize("name", each(["Llama", "Phi-3", "GPT-2", "BERT", "OPT", "T5"], ["Llama"]))
def test_reading_stops_once_a_few_lengths_have_been_seen(name):
    models = twins(build(name, **{"num_layers" if name == "T5" else "num_hidden_layers": 3}))
    for length in (7, 9):
        assert_same_gradients(models, text(length))
    found = kinds(models[0])
    with counting_reads() as reads:
        for length in (5, 12, 16):
            assert_same_gradients(models, text(length))
    assert (reads, kinds(models[0])) == ([], found)


def test_the_cache_is_filled_as_ever_and_does_not_cost_a_read_for_each_layer():
    models, inputs = twins(build("Qwen2", num_hidden_layers=4, intermediate_size=40)), on_device(text())
    with counting_reads() as reads:
        caches = [model(**inputs).past_key_values for model in models]
    assert reads.count(type(models[0].model.layers[0])) == 1
    torch.testing.assert_close(*([(layer.keys, layer.values) for layer in cache.layers] for cache in caches))
    more = inputs["input_ids"][:, :2]
    torch.testing.assert_close(
        *(m(more, past_key_values=cache).logits for m, cache in zip(models, caches, strict=True))
    )


def test_the_manual_lists_them_all():
    rows = (ROOT / "docs" / "architectures.md").read_text().splitlines()
    assert [row.split(" | ")[0].lstrip("| ") for row in rows if row.startswith("| ")][1:] == list(ARCHITECTURES)
