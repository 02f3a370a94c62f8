"""Fine-tunes a pretrained language model under Hugging Face's Trainer, as it is and accelerated, and compares the two.

The text is the paragraphs of Python's manual, so the batches are uneven. Needs: pip install transformers accelerate
"""

import argparse
import gc
import resource
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import torchweld


class Run(NamedTuple):
    losses: list[float]
    tokens_a_second: float
    peak_bytes: int


class Clock(transformers.TrainerCallback):
    """Notes the time and the real tokens so far at each step. Logging the loss has waited for the GPU."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "loss" in logs:
            self.marks.append((time.perf_counter(), state.num_input_tokens_seen))

    def rate(self) -> float:
        """Over the second half of the steps. In the first, layers are read and kernels are built."""
        (start, before), (end, after) = self.marks[(len(self.marks) - 1) // 2], self.marks[-1]
        return (after - before) / (end - start)


def load(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(options.model)
    # Without dropout the two runs differ by rounding alone.
    config.update({name: 0.0 for name in config.to_dict() if name.endswith(("dropout", "pdrop"))})
    if options.random_weights:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(options.model, config=config, dtype=torch.float32)


def finetune(options: argparse.Namespace, rows: list[Any], collate: Any, accelerated: bool) -> Run:
    model, clock, has_gpu = load(options), Clock(), torch.cuda.is_available()
    if accelerated:
        torchweld.accelerate(model, fuse_loss=True, pack=True, graphs=True)
    if has_gpu:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-4,
            bf16=has_gpu,
            logging_steps=1,
            include_num_input_tokens_seen="non_padding",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    if accelerated:
        print(torchweld.acceleration_report(model))
    # Reserved and not allocated memory, since only that counts what CUDA graphs hold. On a CPU, the most so far.
    peak = torch.cuda.max_memory_reserved() if has_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Run([float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry], clock.rate(), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--random-weights", action="store_true", help="load only the configuration and the tokenizer")
    parser.add_argument("--steps", type=int, default=200, help="at least 2")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=512, help="the most tokens in a paragraph")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("timing needs at least 2 steps")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    rows = [tokenizer(text, truncation=True, max_length=options.length) for text in paragraphs if len(text) > 80]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    runs = {name: finetune(options, rows, collate, name == "accelerated") for name in ("original", "accelerated")}
    print(f"{'':12}{'first loss':>12}{'last loss':>12}{'tokens/s':>12}{'peak MiB':>12}")
    for name, (losses, rate, peak) in runs.items():
        print(f"{name:12}{losses[0]:12.4f}{losses[-1]:12.4f}{rate:12,.0f}{peak / 2**20:12,.0f}")
    pairs = zip(*(run.losses for run in runs.values()), strict=True)
    print(f"largest difference in a step's loss: {max(abs(first - second) for first, second in pairs):.2g}")


if __name__ == "__main__":
    main()
