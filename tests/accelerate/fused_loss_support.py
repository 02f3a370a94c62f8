"""Small language models, and checks of the fused loss against their untouched twins."""

import contextlib
import copy
import warnings

import pytest
import torch
from support import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode

from torchweld._accelerate import loss

transformers = pytest.importorskip("transformers")

CLASSES = 101
_SIZES = {"vocab_size": CLASSES, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_ENCODER = {**_SIZES, "intermediate_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
_BOTH = {"vocab_size": CLASSES, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "dropout": 0.0}
_BOTH |= {"decoder_start_token_id": 1}
for _side in ("encoder", "decoder"):
    _BOTH |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 2, f"{_side}_ffn_dim": 48}
_T5 = {"vocab_size": CLASSES, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "tied": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "capped": ("Gemma2ForCausalLM", {**_DECODER, "final_logit_softcapping": 3.0}),
    "scaled": ("GraniteForCausalLM", {**_DECODER, "logits_scaling": 3.0}),
    "experts": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 2, "output_router_logits": True}),
    "bert": ("BertForMaskedLM", _ENCODER),
    "roberta": ("RobertaForMaskedLM", _ENCODER),
    "albert": ("AlbertForMaskedLM", {**_ENCODER, "embedding_size": 16}),
    "distilbert": ("DistilBertForMaskedLM", {**_SIZES, "hidden_dim": 48}),
    "t5": ("T5ForConditionalGeneration", {**_T5, "dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "bart": ("BartForConditionalGeneration", _BOTH),
    "whisper": ("WhisperForConditionalGeneration", {**_BOTH, "num_mel_bins": 4, "max_source_positions": 4}),
}


def build(family="llama", **changes):
    name, options = FAMILIES[family]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**options | changes))
    for tensor in (*model.parameters(), *[getattr(model, "final_logits_bias", torch.empty(0))]):
        torch.nn.init.normal_(tensor, 0.5 if tensor.dim() == 1 else 0.0, 0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.to(DEVICE).train()


def attached(model):
    loss.attach(model)
    return model


def twins(family="llama", **changes):
    model = build(family, **changes)
    return attached(copy.deepcopy(model)), model


def batch(family="llama", length=7):
    """Five rows have a label."""
    generator = torch.Generator().manual_seed(3)
    tokens = torch.randint(3, CLASSES, (2, length), generator=generator)
    labelled = torch.zeros(2, length, dtype=torch.bool)
    labelled[[0, 0, 0, 1, 1], [1, 2, 6, 3, 4]] = True
    inputs = {"input_ids": tokens, "labels": tokens.masked_fill(~labelled, -100)}
    if family == "whisper":
        inputs = {"input_features": torch.randn(2, 4, 8, generator=generator), "labels": inputs["labels"]}
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def results(model, *args, **inputs):
    model.zero_grad()
    value = model(*args, **inputs)[0]
    value.backward()
    return [value.detach(), *(param.grad for param in model.parameters())]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


class Shapes(TorchDispatchMode):
    """Records the shape of every tensor that is computed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.seen.append((operator.__name__.split(".")[0], tuple(result.shape)))
        return result

    @property
    def has_logits(self):
        return (2, 7, CLASSES) in [shape for _, shape in self.seen]


@contextlib.contextmanager
def our_warnings():
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [str(each.message) for each in caught if "fuse the loss" in str(each.message)]


def assert_fused(models, *args, **inputs):
    with our_warnings() as warned, Shapes() as shapes:
        actual = results(models[0], *args, **inputs)
    assert (warned, set(loss.status(models[0]).values()), shapes.has_logits) == ([], {None}, False)
    assert_close(actual, results(models[1], *args, **inputs))


def assert_unfused(models, reason, **inputs):
    """Right, with one warning in two steps."""
    with our_warnings() as warned:
        results(models[0], **inputs)
        actual = results(models[0], **inputs)
    (said,) = loss.status(models[0]).values()
    assert warned == [f"torchweld did not fuse the loss: {said}"]
    assert reason in said
    assert_close(actual, results(models[1], **inputs))
