"""Whole training steps of Hugging Face models, with random weights and a fixed batch."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchweld import optim
from torchweld._accelerate.api import accelerate
from torchweld._bench.accuracy import check_model_gradients
from torchweld._bench.benchmark import CAPTURED, OURS, Benchmark, Run, installed
from torchweld._capture import CapturedStep


@dataclasses.dataclass(frozen=True)
class _Recipe:
    build: Callable[[int | None], Any]  # From a number of layers, or None for all.
    batch: tuple[int, int]
    labelled_share: float
    autocast: bool
    captured: bool = False

    def inputs(self, model: Any) -> dict[str, Tensor]:
        torch.manual_seed(1)
        tokens = torch.randint(model.config.vocab_size, self.batch)
        return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(self.batch) > self.labelled_share, -100)}

    def backward(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
            loss = model(**inputs).loss
        loss.backward()
        return loss.detach()


def _bert(layers: int | None) -> Any:
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    return BertForMaskedLM(BertConfig(num_hidden_layers=layers or 24, **sizes))


def _llama(layers: int | None) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 8192,
        "vocab_size": 128256,
    }
    config = LlamaConfig(num_hidden_layers=layers or 16, tie_word_embeddings=True, use_cache=False, **sizes)
    return LlamaForCausalLM(config).bfloat16()


def _compile_by_layer(model: Any) -> Any:
    """Each layer and the loss on their own, which is faster than compiling the whole model."""
    for module in model.modules():
        if type(module).__name__.endswith("Layer"):
            module.compile()
    if hasattr(model, "lm_head"):
        model.loss_function = torch.compile(model.loss_function)
        return model
    head, encoder = model.cls, model.bert

    @torch.compile
    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(head(hidden).flatten(0, 1), labels.flatten())

    model.forward = lambda input_ids, labels: _Result(loss(encoder(input_ids)[0], labels))
    return model


@dataclasses.dataclass
class _Result:
    loss: Tensor


def _liger(model: Any) -> Any:
    """Liger replaces names in the Llama module for good, so the other contenders get them back."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    before = dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=model)
    patched = dict(vars(modeling_llama))
    vars(modeling_llama).update(before)
    model.register_forward_pre_hook(lambda *_: vars(modeling_llama).update(patched))
    model.register_forward_hook(lambda *_: vars(modeling_llama).update(before), always_call=True)
    return model


def _stepper(recipe: _Recipe, convert: Callable[[Any], Any], ours: bool, device: torch.device) -> Run:
    with device:
        torch.manual_seed(0)
        model = recipe.build(None).train()
        inputs = recipe.inputs(model)
    params = list(model.parameters())
    optimizer = optim.AdamW(params, 1e-5, max_grad_norm=1.0) if ours else torch.optim.AdamW(params, 1e-5, fused=True)
    converted: list[Any] = []

    def step() -> None:
        if not converted:  # Here, so that converting counts in the first call's time.
            converted.append(convert(model))
        recipe.backward(converted[0], inputs)
        if not ours:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _accelerate(model: Any) -> Any:
    return accelerate(model, fuse_loss=True)


def _check(recipe: _Recipe, device: torch.device) -> None:
    """Two layers, with no dropout."""
    with device:
        plain = recipe.build(2).train()
        inputs = {name: value[:2] for name, value in recipe.inputs(plain).items()}
    for module in plain.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    ours, exact = _accelerate(copy.deepcopy(plain)), copy.deepcopy(plain).float()
    recipe.backward(ours, inputs)
    recipe.backward(plain, inputs)
    dataclasses.replace(recipe, autocast=False).backward(exact, inputs)
    check_model_gradients(ours, plain, exact)


def _benchmark(name: str, work: str, recipe: _Recipe, peers: dict[str, Callable[[Any], Any]]) -> Benchmark:
    def contenders(device: torch.device) -> dict[str, Run]:
        torch.compiler.reset()
        converters: dict[str, Callable[[Any], Any]]
        converters = {OURS: _accelerate, "eager": lambda model: model, "compile": _compile_by_layer}
        converters |= {peer: convert for peer, convert in peers.items() if installed(peer)}
        runs = {peer: _stepper(recipe, convert, peer == OURS, device) for peer, convert in converters.items()}
        if recipe.captured:
            runs[CAPTURED] = CapturedStep(_stepper(recipe, _accelerate, True, device), warmup=1)
        return runs

    return Benchmark(name, work, lambda device: _check(recipe, device), contenders, clock="wall")


BENCHMARKS = [
    _benchmark(
        "step-bert", "BERT-large masked LM, 32 x 512, bf16 autocast, clipping, AdamW",
        _Recipe(_bert, (32, 512), 0.15, autocast=True, captured=True), {},
    ),
    _benchmark(
        "step-llama", "Llama of 1.2B parameters, 4 x 2048, bf16, clipping, AdamW",
        _Recipe(_llama, (4, 2048), 1.0, autocast=False), {"liger": _liger},
    ),
]  # fmt: skip
