"""Models with random weights, and their batches. Each is made on torch's default device."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld._bench.steps.case import Size

Batch = dict[str, Tensor]
IGNORED = -100
_UNEVEN_BATCHES = 8
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 128}


def _model_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch).loss


def _image_loss(model: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["images"]), batch["labels"])


@dataclasses.dataclass(frozen=True)
class Workload:
    """
    Attributes:
        layer: The name of the repeated layer's class, or None for a model that is faster when compiled whole.
        sgd: SGD with momentum, instead of AdamW with clipping.
    """

    model: Callable[[Size], Any]
    batches: Callable[[Any, Size], list[Batch]]
    layer: str | None
    autocast: bool = True
    sgd: bool = False
    loss: Callable[[Any, Batch], Tensor] = _model_loss


def _sizes(size: Size, **full: Any) -> dict[str, Any]:
    return full | ({} if size == "full" else {"num_hidden_layers": 2}) | (_TINY if size == "tiny" else {})


def _bert_base(size: Size) -> Any:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(**_sizes(size)))


def _bert_large(size: Size) -> Any:
    from transformers import BertConfig, BertForMaskedLM

    sizes = _sizes(size, num_hidden_layers=24, hidden_size=1024, num_attention_heads=16, intermediate_size=4096)
    return BertForMaskedLM(BertConfig(**sizes))


def _decoder(family: str, size: Size, tiny: dict[str, Any], **full: Any) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = _sizes(size, **full) | ({"num_key_value_heads": 1, "head_dim": 16, **tiny} if size == "tiny" else {})
    config = AutoConfig.for_model(family, use_cache=False, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _llama(size: Size) -> Any:
    return _decoder(
        "llama", size, {}, num_hidden_layers=16, hidden_size=2048, num_attention_heads=32, num_key_value_heads=8,
        intermediate_size=8192, vocab_size=128256, tie_word_embeddings=True,
    )  # fmt: skip


def _wide_llama(size: Size) -> Any:
    return _decoder(
        "llama", size, {}, num_hidden_layers=8, hidden_size=4096, num_attention_heads=32, num_key_value_heads=8,
        intermediate_size=14336, vocab_size=32000,
    )  # fmt: skip


def _experts(size: Size) -> Any:
    tiny = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return _decoder(
        "qwen3_moe", size, tiny, num_hidden_layers=4, hidden_size=2048, num_attention_heads=32, num_key_value_heads=4,
        head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
        vocab_size=32000,
    )  # fmt: skip


def _lora(size: Size) -> Any:
    from peft import LoraConfig, get_peft_model

    # Both factors start random, so that both have gradients to check.
    config = LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(_llama(size), config)


def _vit(size: Size) -> Any:
    import timm

    sizes = {"full": {}, "shallow": {"depth": 2}, "tiny": {"depth": 2, "embed_dim": 32, "num_heads": 2, "img_size": 32}}
    return timm.create_model("vit_base_patch16_224", **sizes[size])


def _convnext(size: Size) -> Any:
    import timm

    shallow = {"depths": (1, 1, 2, 1)}
    sizes = {"full": {}, "shallow": shallow, "tiny": shallow | {"dims": (8, 8, 16, 16)}}
    return timm.create_model("convnext_tiny", **sizes[size]).to(memory_format=torch.channels_last)


def _resnet(size: Size) -> Any:
    from torchvision.models import resnet50
    from torchvision.models.resnet import Bottleneck, ResNet

    model = resnet50() if size == "full" else ResNet(Bottleneck, [2, 1, 1, 1])
    if size != "full":  # The stem and the first stage have every kind of block.
        model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
        model.fc = torch.nn.Linear(256, 1000)
    return model.to(memory_format=torch.channels_last)


def _rows(size: Size, full: int) -> int:
    return {"full": full, "shallow": max(full // 16, 2), "tiny": 2}[size]


def _tokens(rows: int, length: int, labelled_share: float = 1.0) -> Callable[[Any, Size], list[Batch]]:
    def batches(model: Any, size: Size) -> list[Batch]:
        tokens = torch.randint(model.config.vocab_size, (_rows(size, rows), 24 if size == "tiny" else length))
        return [{"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) > labelled_share, IGNORED)}]

    return batches


def _uneven(rows: int, median: int, longest: int, classify: bool = False) -> Callable[[Any, Size], list[Batch]]:
    def batch(vocabulary: int, lengths: list[int]) -> Batch:
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        tokens = torch.randint(1, vocabulary, mask.shape) * mask
        labels = torch.randint(2, (len(lengths),)) if classify else tokens.masked_fill(~mask, IGNORED)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    def batches(model: Any, size: Size) -> list[Batch]:
        # Drawn on the host, so that the lengths are the same on every card.
        shape = _UNEVEN_BATCHES if size == "full" else 2, _rows(size, rows)
        spread = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").mul(0.6).exp()
        lengths = ((16 if size == "tiny" else median) * spread).long().clamp(8, longest)
        return [batch(model.config.vocab_size, row) for row in lengths.tolist()]

    return batches


def _images(rows: int, layout: torch.memory_format) -> Callable[[Any, Size], list[Batch]]:
    def batches(model: Any, size: Size) -> list[Batch]:
        side = 32 if size == "tiny" else 224
        images = torch.randn(_rows(size, rows), 3, side, side).contiguous(memory_format=layout)
        return [{"images": images, "labels": torch.randint(1000, (len(images),))}]

    return batches


FINETUNE = Workload(_bert_base, _uneven(32, 64, 512, classify=True), "BertLayer")
LORA = Workload(_lora, _uneven(4, 320, 2048), "LlamaDecoderLayer")
BERT = Workload(_bert_large, _tokens(32, 512, 0.15), "BertLayer")
LLAMA = Workload(_llama, _tokens(4, 2048), "LlamaDecoderLayer", autocast=False)
WIDE_LLAMA = Workload(_wide_llama, _tokens(4, 2048), "LlamaDecoderLayer", autocast=False)
EXPERTS = Workload(_experts, _tokens(4, 2048), "Qwen3MoeDecoderLayer", autocast=False)
VIT = Workload(_vit, _images(128, torch.contiguous_format), "Block", loss=_image_loss)
CONVNEXT = Workload(_convnext, _images(128, torch.channels_last), "ConvNeXtBlock", loss=_image_loss)
RESNET = Workload(_resnet, _images(256, torch.channels_last), None, sgd=True, loss=_image_loss)
