"""Whole training steps. `STEPS[name].step(contender, device)` builds one contender's, to time or to profile."""

from torchweld._bench.steps import workloads
from torchweld._bench.steps.accelerated import AcceleratedCase
from torchweld._bench.steps.case import StepCase
from torchweld._bench.steps.dlrm import DlrmCase

_CASES: list[StepCase] = [
    AcceleratedCase(
        "step-finetune",
        "BERT-base classifier, 32 sequences of median 64, bf16 autocast, clipping, AdamW",
        workloads.FINETUNE,
        options=("pack", "graphs"),
        peers=("compile-graphs",),
    ),
    AcceleratedCase(
        "step-lora",
        "LoRA of rank 16 on a Llama of 1.2B parameters, 4 sequences of median 320, bf16 autocast, clipping, AdamW",
        workloads.LORA,
        options=("fuse_loss", "pack", "graphs"),
        peers=("liger",),
    ),
    AcceleratedCase(
        "step-bert",
        "BERT-large masked LM, 32 x 512, 15% masked, bf16 autocast, clipping, AdamW",
        workloads.BERT,
        options=("fuse_loss", "graphs"),
    ),
    AcceleratedCase(
        "step-llama",
        "Llama of 1.2B parameters, 4 x 2048, bf16, clipping, AdamW",
        workloads.LLAMA,
        options=("fuse_loss", "graphs"),
        peers=("liger",),
    ),
    AcceleratedCase(
        "step-llama-fp8",
        "step-llama, with FP8 products in the layers",
        workloads.LLAMA,
        options=("fuse_loss", "graphs", "fp8"),
        peers=("torchao",),
    ),
    AcceleratedCase(
        "step-wide-fp8",
        "8 layers of Llama 3 8B's sizes, vocabulary 32000, 4 x 2048, bf16 with FP8 products, clipping, AdamW",
        workloads.WIDE_LLAMA,
        options=("fuse_loss", "graphs", "fp8"),
        peers=("torchao",),
    ),
    AcceleratedCase(
        "step-moe",
        "4 layers of Qwen3-30B-A3B's sizes, vocabulary 32000, 4 x 2048, bf16, clipping, AdamW",
        workloads.EXPERTS,
        options=("fuse_loss", "graphs"),
        peers=("liger",),
    ),
    AcceleratedCase(
        "step-vit",
        "ViT-B/16, 128 x 224 x 224, bf16 autocast, clipping, AdamW",
        workloads.VIT,
        options=("graphs",),
    ),
    AcceleratedCase(
        "step-convnext",
        "ConvNeXt-T, 128 x 224 x 224, channels-last, bf16 autocast, clipping, AdamW",
        workloads.CONVNEXT,
        options=("graphs",),
    ),
    AcceleratedCase(
        "step-resnet",
        "ResNet-50, 256 x 224 x 224, channels-last, bf16 autocast, SGD",
        workloads.RESNET,
        options=("graphs",),
    ),
    DlrmCase(),
]
STEPS = {case.name: case for case in _CASES}
