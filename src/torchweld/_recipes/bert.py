"""A pre-norm BERT over bytes, built from our modules or from torch's. The two have the same state dict."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchweld import nn, optim
from torchweld._recipes import precision, ranks
from torchweld._recipes.recipe import Learner, Options, replayed
from torchweld._recipes.text import MASK_TOKEN, VOCABULARY, Batch, load_corpus, sample_batch


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    batch: int
    length: int
    dropout: float
    peak_lr: float
    steps: int
    warmup_steps: int = 100
    fp8: bool = False


SIZES = {
    "tiny": Size(layers=2, width=64, heads=4, batch=32, length=32, dropout=0.0, peak_lr=6e-3, steps=300),
    "base": Size(layers=12, width=768, heads=12, batch=128, length=128, dropout=0.1, peak_lr=4e-4, steps=1000),
    "large": Size(layers=24, width=1024, heads=16, batch=128, length=128, dropout=0.1, peak_lr=2e-4, steps=1000),
}
MASK_MARK = "[MASK]"
_HELD_OUT_BATCHES = 16


def learning_rate(size: Size, step: int) -> float:
    """It does not depend on the run's length, so a finished run can be continued."""
    return size.peak_lr * min(step / size.warmup_steps, (size.warmup_steps / step) ** 0.25)


def _waves(length: int, width: int) -> Tensor:
    """Sinusoids as the first position vectors: attention finds a byte's neighbours in them far sooner than in noise."""
    angles = torch.arange(length)[:, None] * torch.logspace(0.3, -1.5, width // 2)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Bert(torch.nn.Module):
    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        library: Any = nn if fused else torch.nn
        layer_type: Any = (
            functools.partial(nn.TransformerLayer, fp8=size.fp8) if fused else torch.nn.TransformerEncoderLayer
        )
        self.embedding = torch.nn.Embedding(VOCABULARY, size.width)
        self.position = torch.nn.Parameter(2 * _waves(size.length, size.width))
        self.layers = torch.nn.ModuleList()
        for _ in range(size.layers):
            layer = layer_type(
                size.width, size.heads, 4 * size.width, size.dropout, "gelu", batch_first=True, norm_first=True
            )
            layer.dropout.p = 0.0  # BERT has no dropout after the activation.
            self.layers.append(layer)
        self.norm = library.LayerNorm(size.width)
        self.head = torch.nn.Linear(size.width, VOCABULARY)
        self.loss = library.CrossEntropyLoss()

    def logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = self.embedding(tokens) + self.position
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(self.norm(hidden.flatten(0, 1).index_select(0, positions)))

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.logits(batch.tokens, batch.positions), batch.labels)


class BertLearner(Learner):
    model: Bert

    def __init__(self, size: Size, fused: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.size, self.fused, self.device = size, fused, device
        self.model = Bert(size, fused).to(device)
        self._parallel = ranks.data_parallel(self.model)
        params, betas = self.model.parameters(), (0.9, 0.98)
        self.optimizer = (
            optim.AdamW(params, betas=betas, max_grad_norm=1.0)
            if fused
            else torch.optim.AdamW(params, betas=betas, fused=True)
        )
        self._updater = precision.Updater(self.optimizer, fused, device)
        self.trainers = self._updater.trainers
        self._learn = replayed(self._learn_from, device) if fused else self._learn_from

    def _loss(self, model: torch.nn.Module, batch: Batch) -> Tensor:
        with precision.autocast(self.device):
            return model(batch)

    def train_step(self, batch: Batch, step: int) -> Tensor:
        torch.manual_seed(step * ranks.count() + ranks.rank())  # So that a resumed run draws the same dropout masks.
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.size, step)
        return self._learn(batch.take(ranks.own_rows(self.size.batch)) if ranks.count() > 1 else batch)

    def _learn_from(self, batch: Batch) -> Tensor:
        loss = ranks.weighed(self._loss(self._parallel, batch), self.size.batch)
        self._updater.learn_from(loss)
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        self.model.eval()
        loss = torch.stack([self._loss(self.model, batch) for batch in batches]).mean().item()
        self.model.train()
        return {"loss": loss}

    @torch.no_grad()
    def predict(self, lines: Iterable[str]) -> Iterator[str]:
        """Each line with its most likely byte in the place of every mark."""
        length = self.size.length
        around = torch.arange(length, device=self.device) - length // 2
        for line in lines:
            tokens = [token for part in line.split(MASK_MARK) for token in (*part.encode(), MASK_TOKEN)]
            text = torch.tensor([*tokens[:-1], ord("\n")], device=self.device)
            filled, masks = text.clone(), (text == MASK_TOKEN).nonzero()
            # Each mask is the middle of a window. A short line repeats to fill it, as a short text does in training.
            for places in masks.split(self.size.batch) if len(masks) else ():
                middles = torch.arange(len(places), device=self.device) * length + length // 2
                logits = self.model.logits(text[(places + around) % len(text)], middles)
                filled[places[:, 0]] = logits[:, :MASK_TOKEN].argmax(1)
            yield bytes(filled[:-1].tolist()).decode(errors="replace")


class BertRecipe:
    unit, last_learning_step = "tokens", None

    def __init__(self, options: Options, device: torch.device) -> None:
        self.corpus, self.device = load_corpus(options.data, options.held_out, device), device
        self.size: Size = options.resized(default := SIZES[options.size])
        self.title, self.notes = f"BERT-{options.size} on {len(self.corpus.train):,} bytes of text", self.corpus.notes
        if options.fp8:
            self.size, self.notes = precision.with_fp8(self.size, self.notes, device)
        self.settings: dict[str, Any] = {"recipe": "bert", "--data": self.corpus.digest, **options.settings(default)}
        self.steps, self.warmup_steps, self.batch = self.size.steps, self.size.warmup_steps, self.size.batch
        self.units_per_step, self.units_per_pass = self.size.batch * self.size.length, len(self.corpus.train)

    def learner(self, fused: bool) -> Learner:
        return BertLearner(self.size, fused, self.device)

    def batches(self, first_step: int) -> Iterator[Batch]:
        for step in itertools.count(first_step):
            yield sample_batch(self.corpus.train, self.size.batch, self.size.length, step)

    def held_out(self) -> list[Batch]:
        shape = self.size.batch, self.size.length
        return [sample_batch(self.corpus.held_out, *shape, seed) for seed in range(_HELD_OUT_BATCHES)]
