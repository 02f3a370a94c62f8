"""Fine-tunes a pretrained GPT-2 under Hugging Face's Trainer, as it is and accelerated, and compares the losses.

Needs: pip install transformers accelerate
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torchweld


def finetune(options: argparse.Namespace, rows: list[dict[str, list[int]]], accelerated: bool) -> list[float]:
    # Without dropout the two runs differ by rounding alone.
    model = AutoModelForCausalLM.from_pretrained(options.model, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    if accelerated:
        torchweld.accelerate(model, fuse_loss=True)
        print(torchweld.acceleration_report(model))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-4,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    return [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    starts = range(0, len(tokens) - options.length, options.length)
    rows = [dict.fromkeys(("input_ids", "labels"), tokens[start : start + options.length]) for start in starts]

    losses = list(zip(finetune(options, rows, False), finetune(options, rows, True), strict=True))
    print("step  original  accelerated")
    for step, (original, accelerated) in enumerate(losses, 1):
        print(f"{step:4}  {original:8.4f}  {accelerated:11.4f}")
    print(f"largest difference: {max(abs(original - accelerated) for original, accelerated in losses):.2g}")


if __name__ == "__main__":
    main()
