"""Real libraries' training loops, each as its users write it. They find Apex by themselves, or are told to use it.

Each gives its losses by name. Libraries look for Apex when they are imported, so a process runs them one way only.
"""

import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pretend_gpu import pretending_gpu
from support import DEVICE

STEPS = 6
# timm's name for Apex's optimizer, and for its own with the same rule.
TIMM_RUNS = {
    "fusedadamw": ("adamw", "test_convnext", {}),
    "fusedadam": ("adam", "test_vit", {"norm_layer": "rmsnorm"}),
    "fusedsgd": ("sgd", "test_convnext", {"norm_layer": "rmsnorm2d"}),
    "fusedlamb": ("lamb", "test_vit", {}),
    "fusednovograd": ("novograd", "test_vit", {}),
}
# Megatron fuses its softmax only in 16 bits, and takes the norm of `apex.contrib` from a width of 1024.
GPT_RUNS = {"gpt-fp32": (32, torch.float32), "gpt-bf16": (32, torch.bfloat16), "gpt-wide": (1024, torch.bfloat16)}
NOVOGRAD_OF_THE_PAPER = {"reg_inside_moment": True, "grad_averaging": False, "bias_correction": False}


def timm_models(with_apex):
    import timm.optim

    timm.layers.set_fast_norm()
    curves = {}
    for fused, (plain, name, options) in TIMM_RUNS.items():
        torch.manual_seed(0)
        size = {"img_size": 32} if "vit" in name else {"ls_init_value": 0.5}
        model = timm.create_model(name, num_classes=5, **size, **options).to(DEVICE)
        with pretending_gpu(only_its_presence=True):  # timm's factory asks for nothing more.
            rate, chosen = 1e-4 if "adam" in fused else 3e-3, fused if with_apex else plain
            rule = NOVOGRAD_OF_THE_PAPER if chosen == "fusednovograd" else {}
            optimizer = timm.optim.create_optimizer_v2(model, chosen, rate, 0.05, **rule)
        images, labels, curves[fused] = torch.randn(4, 3, 32, 32, device=DEVICE), torch.arange(4, device=DEVICE), []
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            curves[fused].append(loss.item())
    return curves


def t5_trainer(with_apex):
    import transformers

    sizes = {"vocab_size": 32, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    rows = torch.randint(2, 32, (4, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row.flip(0)} for row in rows]

    def train(level, folder, resume=None):
        options = {"optim": "adamw_apex_fused" if with_apex else "adamw_torch"}
        if level:
            options |= {"fp16": True, "half_precision_backend": "apex", "fp16_opt_level": level}
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, learning_rate=5e-3, weight_decay=0.1, lr_scheduler_type="constant",
            save_steps=STEPS // 2, save_strategy="no" if level else "steps", report_to=[], disable_tqdm=True,
            logging_steps=1, use_cpu=DEVICE.type == "cpu", **options,
        )  # fmt: skip
        torch.manual_seed(0)
        model = transformers.T5ForConditionalGeneration(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with tempfile.TemporaryDirectory() as folder:
        curves = {"t5": train(None, folder)}
        curves["t5-resumed"] = train(None, folder, f"{folder}/checkpoint-{STEPS // 2}")
        for level in ("O2", "O1") if with_apex else ():
            from apex import amp

            losses = train(level, folder)  # The first steps may overflow, and are then skipped.
            curves[f"t5-{level}"] = losses[-amp.state_dict()["loss_scaler0"]["unskipped"] :]
            amp.init(enabled=False)
    return curves


def _gpt(with_apex, width, dtype):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    fusions = dict.fromkeys(("masked_softmax_fusion", "gradient_accumulation_fusion", "persist_layer_norm"), with_apex)
    precision = {"bf16": dtype == torch.bfloat16, "params_dtype": dtype}
    config = TransformerConfig(
        num_layers=1, hidden_size=width, ffn_hidden_size=64, kv_channels=8, num_attention_heads=4, hidden_dropout=0.0,
        attention_dropout=0.0, use_cpu_initialization=True, **precision, **fusions,
    )  # fmt: skip
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=64, max_sequence_length=32).to(DEVICE, dtype)
    sharded = {"use_distributed_optimizer": width < 1024}
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded), model)
    settings = OptimizerConfig(lr=0.2 / width, weight_decay=0.1, clip_grad=0.5, **precision, **sharded)
    optimizer = get_megatron_optimizer(settings, [model])
    tokens, places = torch.randint(64, (2, 33)).to(DEVICE), torch.arange(32, device=DEVICE).expand(2, -1)
    future, losses = torch.ones(1, 1, 32, 32, dtype=torch.bool, device=DEVICE).triu(1), []
    for _ in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(tokens[:, :-1], places, future, labels=tokens[:, 1:].contiguous()).float().mean()
        loss.backward()
        model.finish_grad_sync()
        _, norm, _ = optimizer.step()
        losses.append((loss.item(), float(norm)))
    return losses


def megatron_gpt(with_apex):
    torch._dynamo.config.disable = True  # Megatron compiles its own pointwise functions, which takes most of a minute.
    vars(torch.jit).setdefault("script", None)  # It looks this up on import, and newer versions of torch have none.
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    curves = {}
    with pretending_gpu():
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        for name, options in GPT_RUNS.items():
            curves[name], curves[f"{name}-norms"] = zip(*_gpt(with_apex, *options), strict=True)
    dist.destroy_process_group()
    return curves


PROGRAMS = timm_models, t5_trainer, megatron_gpt
