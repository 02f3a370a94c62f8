"""Trains a Llama of 103M parameters on Python source, byte by byte, in bf16 or in FP8, and saves its loss curve.

Usage: python fp8_training.py [--fp8] [--seed N] [--steps N] [--experts N]
       python fp8_training.py --plot CURVE.json ...
"""

import argparse
import functools
import json
import math
import random
from pathlib import Path

import torch
from torch import Tensor

import torchweld

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEAK_LR, WARMUP_SHARE, REPORTS, HELD_OUT_BATCHES = 6e-4, 0.1, 10, 16


def load_text(folder: Path) -> tuple[Tensor, Tensor]:
    """The folder's Python files to train on, and every twentieth file to hold out."""
    files = sorted(folder.rglob("*.py"))
    random.Random(0).shuffle(files)
    parts = [file for index, file in enumerate(files) if index % 20], files[::20]
    train, held_out = (bytearray(b"".join(map(Path.read_bytes, part))) for part in parts)
    return torch.frombuffer(train, dtype=torch.uint8).to(DEVICE), torch.frombuffer(held_out, dtype=torch.uint8).to(
        DEVICE
    )


def train(options: argparse.Namespace) -> dict[int, float]:
    """The held-out loss after some of the steps. The seed chooses the first weights and the batches."""
    from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

    text, held_out = load_text(options.text)
    torch.manual_seed(options.seed)
    heads = options.width // 64
    family = functools.partial(MixtralConfig, num_local_experts=options.experts) if options.experts else LlamaConfig
    config = family(
        vocab_size=256, hidden_size=options.width, intermediate_size=options.width * 11 // 4,
        num_hidden_layers=options.layers, num_attention_heads=heads, num_key_value_heads=heads, use_cache=False,
    )  # fmt: skip
    with torch.device(DEVICE):
        model = torchweld.accelerate(AutoModelForCausalLM.from_config(config), fp8=options.fp8)
    optimizer = torchweld.optim.AdamW(model.parameters(), PEAK_LR, (0.9, 0.95), weight_decay=0.1, max_grad_norm=1.0)
    print(f"{sum(param.numel() for param in model.parameters()):,} parameters, {len(text):,} bytes of text", flush=True)

    def batches(text: Tensor, count: int, seed: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(text) - options.length, (count, options.batch, 1), generator=generator)
        places = torch.arange(options.length, device=DEVICE)
        return [text[start + places] for start in starts.to(DEVICE)]

    def loss_of(batch: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(input_ids=batch.long(), labels=batch.long()).loss

    @torchweld.CapturedStep
    def learn(batch: Tensor) -> None:
        loss_of(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    curve, checks = {}, batches(held_out, HELD_OUT_BATCHES, 0)
    for step, batch in enumerate(batches(text, options.steps, options.seed), 1):
        progress = step / options.steps
        optimizer.param_groups[0]["lr"] = PEAK_LR * min(
            progress / WARMUP_SHARE, 0.5 + 0.5 * math.cos(math.pi * progress)
        )
        learn(batch)
        if step == options.steps or step % max(options.steps // REPORTS, 1) == 0:
            with torch.no_grad():
                curve[step] = torch.stack([loss_of(check) for check in checks]).mean().item()
            print(f"step {step}: held-out loss {curve[step]:.4f}", flush=True)
    print(torchweld.acceleration_report(model))
    return curve


def plot(files: list[Path]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for file in files:
        curve = json.loads(file.read_text())
        axes.plot(list(map(int, curve)), list(curve.values()), "o-", markersize=3, label=file.stem.replace("-", " "))
    axes.set(xlabel="step", ylabel="held-out loss, nats a byte")
    axes.legend()
    figure.savefig("fp8-training.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--experts", type=int, help="train a Mixtral with this many experts, and two for each token")
    parser.add_argument("--plot", nargs="+", type=Path, help="draw these saved curves, and train nothing")
    parser.add_argument("--text", type=Path, default=Path(torch.__file__).parent, help="a folder of Python files")
    for name, default in {"seed": 0, "steps": 1000, "width": 1024, "layers": 8, "batch": 16, "length": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.plot:
        plot(options.plot)
    else:
        Path(f"{'FP8' if options.fp8 else 'bf16'}-seed-{options.seed}.json").write_text(json.dumps(train(options)))
