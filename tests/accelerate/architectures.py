"""Tiny models of many architectures, from transformers, timm and torchvision, each with a batch."""

import functools

import torch

VOCABULARY = 101
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = _SIZES | _TOKENS
_DECODER = _ENCODER | {"num_key_value_heads": 1, "head_dim": 16}
_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_IMAGES = _SIZES | {"image_size": 8, "patch_size": 4}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0} | _TOKENS
_BART = {"d_model": 32, "decoder_start_token_id": 1} | _TOKENS
_BART |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("ffn_dim", 48), ("attention_heads", 2))
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
_DELTA_NET |= {f"linear_{part}": 8 for part in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
_MULTIMODAL_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN_VL = {
    "text_config": _DECODER | {"rope_parameters": _MULTIMODAL_ROTARY},
    "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "mlp_ratio": 2},
    "image_token_id": 100, "video_token_id": 99, "vision_start_token_id": 98, "vision_end_token_id": 97,
}  # fmt: skip


def text(length=7):
    tokens = torch.randint(3, 90, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}


def _pixels(size=8, batch=2):
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(0))


def _labelled_images(size=8):
    return {"pixel_values": _pixels(size), "labels": torch.tensor([0, 1])}


def _pairs():
    return {"input_ids": text()["input_ids"], "pixel_values": _pixels(), "return_loss": True}


def _speech():
    return {
        "input_features": torch.randn(2, 8, 12, generator=torch.Generator().manual_seed(0)),
        "labels": text()["input_ids"],
    }


def _text_and_image():
    inputs = text(9)
    inputs["input_ids"][0, 1:7] = torch.tensor([98, 100, 100, 100, 100, 97])
    patches = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))
    kinds = (inputs["input_ids"] == 100).int()
    return inputs | {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": kinds}


def _hub(name, options, inputs=text):
    def build(**changes):
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**options | changes))

    return "transformers", build, inputs


def _images(size):
    return lambda: {"": _pixels(size, 4).contiguous(memory_format=torch.channels_last)}


def _timm(name, size=8, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=3, **options).to(memory_format=torch.channels_last)

    return "timm", build, _images(size)


def _torchvision(build, size):
    def built():
        import torchvision

        return build(torchvision).to(memory_format=torch.channels_last)

    return "torchvision", built, _images(size)


def _mobilenet(torchvision):
    block = functools.partial(torchvision.models.mobilenetv3.InvertedResidualConfig, dilation=1, width_mult=1.0)
    blocks = [
        block(8, 3, 16, 8, False, "RE", 1),
        block(8, 5, 16, 16, True, "HS", 2),
        block(16, 5, 32, 16, True, "HS", 1),
    ]
    return torchvision.models.MobileNetV3(blocks, 8, 3)


class _Detector(torch.nn.Module):
    """RetinaNet with fixed targets."""

    def __init__(self, torchvision):
        super().__init__()
        detection, frozen = torchvision.models.detection, torchvision.ops.FrozenBatchNorm2d
        body = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], norm_layer=frozen)
        backbone = detection.backbone_utils.BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], 8)
        anchors = detection.anchor_utils.AnchorGenerator(((8,), (16,), (24,)), ((1.0,),) * 3)
        self.net = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors)

    def forward(self, images):
        target = {"boxes": images.new_tensor([[4, 4, 20, 20]]), "labels": images.new_ones(1, dtype=torch.int64)}
        return {"loss": sum(self.net(list(images[:2]), [target] * 2).values())}


_VIT = {"img_size": 8, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
_SWIN = {"depths": [2], "num_heads": [2], "embed_dim": 16}
_STAGES = {"depths": (2, 1, 1, 1), "dims": (8, 8, 16, 16)}
ARCHITECTURES = {
    "Llama": _hub("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "Mistral": _hub("MistralForCausalLM", _DECODER | {"sliding_window": 4}),
    "Qwen2": _hub("Qwen2ForCausalLM", _DECODER),
    "Qwen3": _hub("Qwen3ForCausalLM", _DECODER),
    "Gemma 2": _hub("Gemma2ForCausalLM", _DECODER | {"final_logit_softcapping": 3.0}),
    "Gemma 3": _hub("Gemma3ForCausalLM", _DECODER),
    "Phi-2": _hub("PhiForCausalLM", _ENCODER),
    "Phi-3": _hub("Phi3ForCausalLM", _ENCODER | {"num_key_value_heads": 1, "partial_rotary_factor": 0.5}),
    "GLM-4": _hub("Glm4ForCausalLM", _DECODER),
    "GPT-2": _hub("GPT2LMHeadModel", _TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "GPT-NeoX": _hub("GPTNeoXForCausalLM", _ENCODER),
    "OPT": _hub("OPTForCausalLM", _ENCODER | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "Falcon": _hub("FalconForCausalLM", _ENCODER),
    "StarCoder2": _hub("Starcoder2ForCausalLM", _DECODER),
    "OLMo 2": _hub("Olmo2ForCausalLM", _DECODER),
    "Cohere": _hub("CohereForCausalLM", _DECODER),
    "Granite": _hub("GraniteForCausalLM", _DECODER | {"residual_multiplier": 0.3}),
    "Nemotron": _hub("NemotronForCausalLM", _DECODER),
    "Mixtral": _hub("MixtralForCausalLM", _EXPERTS | {"num_local_experts": 4}),
    "Qwen3-MoE": _hub("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 4}),
    "Qwen3-Next": _hub("Qwen3NextForCausalLM", _EXPERTS | _DELTA_NET | {"num_experts": 4}),
    "GLM-4-MoE": _hub("Glm4MoeForCausalLM", _EXPERTS | _GROUPS),
    "OLMoE": _hub("OlmoeForCausalLM", _EXPERTS | {"num_experts": 4}),
    "GPT-OSS": _hub("GptOssForCausalLM", _EXPERTS | {"num_local_experts": 4, "sliding_window": 4}),
    "DeepSeek-V3": _hub(
        "DeepseekV3ForCausalLM", _EXPERTS | _LATENT | _GROUPS | {"num_key_value_heads": 2, "head_dim": 8}
    ),
    "Qwen2-VL": _hub("Qwen2VLForConditionalGeneration", _QWEN_VL, _text_and_image),
    "BERT": _hub("BertForMaskedLM", _ENCODER),
    "RoBERTa": _hub("RobertaForMaskedLM", _ENCODER),
    "DistilBERT": _hub("DistilBertForMaskedLM", _TOKENS | {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48}),
    "ModernBERT": _hub("ModernBertForMaskedLM", _ENCODER | {"cls_token_id": 1, "sep_token_id": 2}),
    "T5": _hub("T5ForConditionalGeneration", _T5),
    "T5 v1.1": _hub("T5ForConditionalGeneration", _T5 | {"feed_forward_proj": "gated-gelu"}),
    "BART": _hub("BartForConditionalGeneration", _BART),
    "Whisper": _hub("WhisperForConditionalGeneration", _BART | {"num_mel_bins": 8, "max_source_positions": 6}, _speech),
    "CLIP": _hub("CLIPModel", {"text_config": _ENCODER, "vision_config": _IMAGES, "projection_dim": 8}, _pairs),
    "ViT": _hub("ViTForImageClassification", _IMAGES, _labelled_images),
    "DINOv2": _hub("Dinov2ForImageClassification", _IMAGES | {"use_swiglu_ffn": True}, _labelled_images),
    "PoolFormer": _hub(
        "PoolFormerForImageClassification",
        {"depths": [2], "hidden_sizes": [8], "num_encoder_blocks": 1},
        lambda: _labelled_images(16) | {"pixel_values": _pixels(16).contiguous(memory_format=torch.channels_last)},
    ),
    "ViT (timm)": _timm("vit_tiny_patch16_224", **_VIT),
    "DeiT III": _timm("deit3_small_patch16_224", drop_path_rate=0.3, **_VIT),
    "EVA-02": _timm("eva02_tiny_patch14_224", **_VIT),
    "Swin": _timm("swin_tiny_patch4_window7_224", 16, img_size=16, window_size=2, **_SWIN),
    "ConvNeXt": _timm("convnext_tiny", 32, drop_path_rate=0.0, **_STAGES),
    "ConvNeXt, 1 x 1 MLP": _timm("convnext_atto", 32, **_STAGES),
    "ResNet-50, group norm": _timm("resnetv2_50d_gn", 32, layers=[2], channels=[128]),
    "Darknet": _timm("darknet17", 32, features_only=True, out_indices=(1,)),
    "ResNet": _torchvision(
        lambda tv: tv.models.ResNet(tv.models.resnet.Bottleneck, [2, 1, 1, 1], 3, width_per_group=8), 64
    ),
    "MobileNetV2": _torchvision(lambda tv: tv.models.MobileNetV2(3, 0.25, [[1, 16, 1, 1], [2, 32, 2, 2]]), 16),
    "MobileNetV3": _torchvision(_mobilenet, 16),
    "Swin (torchvision)": _torchvision(lambda tv: tv.models.SwinTransformer([4, 4], window_size=[2, 2], **_SWIN), 16),
    "RetinaNet": _torchvision(_Detector, 32),
}


def without_dropout(model):
    """Our masks are not torch's. Drop path stays, since torch draws its mask."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None) or module):
            for name, value in list(vars(holder).items()):
                is_rate = "dropout" in name or "pdrop" in name or (name == "p" and isinstance(holder, torch.nn.Dropout))
                if is_rate and isinstance(value, float):
                    setattr(holder, name, 0.0)
    return model


def randomized(model):
    """With no dropout, and no weight at a value that would hide a fault."""
    for param in model.parameters():
        is_vector = sum(size > 1 for size in param.shape) <= 1
        torch.nn.init.normal_(
            param, 0.5 if is_vector else 0.0, 0.2 if is_vector else min(param[0].numel() ** -0.5, 0.2)
        )
    return without_dropout(model).train()


def loss_of(model, inputs):
    result = model(inputs[""]) if "" in inputs else model(**inputs)
    if isinstance(result, list):
        result = result[0]
    return result.float().sin().mean() if isinstance(result, torch.Tensor) else result["loss"]
