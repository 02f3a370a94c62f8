"""Small models of the families that `accelerate` is known to cover."""

import copy

import pytest
import torch
from support import DEVICE

import torchweld

transformers = pytest.importorskip("transformers")

VOCABULARY = 101
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
_DECODER = {**_SIZES, "vocab_size": VOCABULARY, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
_T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
_T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
# Each family's model class and configuration.
FAMILIES = {
    "bert": ("BertForMaskedLM", {**_SIZES, "vocab_size": VOCABULARY}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", {**_DECODER, "final_logit_softcapping": 3.0}),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-gated": ("T5ForConditionalGeneration", {**_T5, "feed_forward_proj": "gated-gelu"}),
    "vit": ("ViTForImageClassification", {**_SIZES, "image_size": 8, "patch_size": 4}),
}


def randomized(model):
    """With no dropout, and no weight at a value that would hide a fault."""
    for param in model.parameters():
        torch.nn.init.normal_(param, 0.5 if param.dim() == 1 else 0.0, 0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.to(DEVICE).train()


def build(family, **changes):
    name, options = FAMILIES[family]
    kind = getattr(transformers, name)
    return randomized(kind(kind.config_class(**options | changes)))


def twins(model, **options):
    return torchweld.accelerate(copy.deepcopy(model), **options), model


def batch(family):
    generator = torch.Generator().manual_seed(3)
    if family == "vit":
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8, generator=generator), "labels": torch.tensor([0, 1])}
    else:
        tokens = torch.randint(3, VOCABULARY, (2, 7), generator=generator)
        mask = torch.arange(7) < torch.tensor([[7], [5]])
        inputs = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def loss_and_gradients(model, *args, **inputs):
    model.zero_grad()
    result = model(*args, **inputs)
    loss = result.sin().sum() if isinstance(result, torch.Tensor) else result[0]
    loss.backward()
    return {"loss": loss.detach(), **{name: param.grad for name, param in model.named_parameters()}}


def assert_twins_agree(models, *args, **inputs):
    torch.testing.assert_close(*(loss_and_gradients(model, *args, **inputs) for model in models), rtol=2e-4, atol=2e-5)
