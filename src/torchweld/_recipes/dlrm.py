"""NVIDIA's DLRM, built from our modules or from torch's. The two have the same state dict."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import distributed, functional, nn, optim
from torchweld._recipes import click_sources, ranks
from torchweld._recipes.clicks import ClickRows, Clicks, ClickSource, SyntheticClicks, rebatched
from torchweld._recipes.recipe import InputError, Learner, Options, replayed


class Size(NamedTuple):
    table_rows: int
    bottom: tuple[int, ...]  # It ends at the tables' width.
    top: tuple[int, ...]
    batch: int
    peak_lr: float
    warmup_steps: int
    steps: int
    held_out: int


_NVIDIA = Size(100_000, (512, 256, 128), (1024, 1024, 512, 256), 65536, 24.0, 8000, 2000, 2**18)
SIZES = {
    "tiny": Size(1000, (32, 16), (64, 32), batch=512, peak_lr=0.5, warmup_steps=20, steps=600, held_out=2**13),
    "base": _NVIDIA,
    "large": _NVIDIA._replace(table_rows=1_000_000),
}
# NVIDIA's warm-up, ended early. The synthetic clicks diverge at about twice this rate.
_SHORT_RUN_LR, _SHORT_RUN_WARMUP = 1.5, 500
_FEWEST_EVALUATED = 4096  # At a time, however small the training batch is.
_DECAY_START, _DECAY_END = 48_000, 72_000


def learning_rate(size: Size, step: int) -> float:
    decay = max(_DECAY_END - step, 0) / (_DECAY_END - _DECAY_START)
    return size.peak_lr * min(step / size.warmup_steps, 1.0, decay**2)


class Dlrm(torch.nn.Module):
    def __init__(self, size: Size, numbers: int, tables: Sequence[int], out_dtype: torch.dtype) -> None:
        super().__init__()
        self.embeddings = nn.EmbeddingTables(tables, size.bottom[-1], hash_ids=True, out_dtype=out_dtype)
        self.bottom = nn.MLP([numbers, *size.bottom], activate_last=True)
        self.top = nn.MLP([nn.DotInteraction().out_features(len(tables) + 1, size.bottom[-1]), *size.top, 1])
        for layer in [*self.bottom.layers, *self.top.layers[:-1]]:
            torch.nn.init.xavier_normal_(layer.get_parameter("weight"))
            bias = layer.get_parameter("bias")
            torch.nn.init.normal_(bias, std=len(bias) ** -0.5)

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        return self.top(functional.dot_interaction(self.embeddings(ids), dense=self.bottom(numbers)))[:, 0]


class PlainDlrm(Dlrm):
    """It only keeps its weights in our modules."""

    def look_up(self, ids: Tensor) -> Tensor:
        starts = self.embeddings.starts
        return F.embedding(ids % starts.diff() + starts[:-1], self.embeddings.weight, sparse=True)

    def dense_part(self, numbers: Tensor, features: Tensor) -> Tensor:
        for layer in self.bottom.layers:
            numbers = F.relu(layer(numbers))
        vectors = torch.cat([numbers[:, None], features.to(numbers.dtype)], 1)
        rows, columns = torch.tril_indices(vectors.shape[1], vectors.shape[1], -1, device=vectors.device)
        padding = numbers.new_zeros(len(numbers), -(numbers.shape[1] + len(rows)) % 8)
        hidden = torch.cat([numbers, torch.bmm(vectors, vectors.mT)[:, rows, columns], padding], 1)
        *layers, last = self.top.layers
        for layer in layers:
            hidden = F.relu(layer(hidden))
        return last(hidden)[:, 0]

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        return self.dense_part(numbers, self.look_up(ids))


class HybridDlrm(torch.nn.Module):
    """A `Dlrm` on several ranks, as NVIDIA trains it: each holds some of the tables, and a copy of all the rest."""

    def __init__(self, model: Dlrm) -> None:
        super().__init__()
        whole = model.embeddings
        self.embeddings = distributed.ShardedEmbeddingTables(
            whole.num_embeddings, whole.embedding_dim, hash_ids=True, out_dtype=whole.out_dtype
        )
        self.embeddings.load_state_dict(whole.state_dict())
        self.bottom, self.top = model.bottom, model.top
        self._parallel = [ranks.data_parallel(part) for part in (self.bottom, self.top)]

    def forward(self, numbers: Tensor, ids: Tensor, batch_sizes: Sequence[int] | None = None) -> Tensor:
        bottom, top = self._parallel
        features = self.embeddings(ids, batch_sizes=batch_sizes)
        return top(functional.dot_interaction(features, dense=bottom(numbers)))[:, 0]


def area_under_curve(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click scores above a non-click, with ties as a half. NaN if there is only one kind."""
    clicks, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return (below.sum().double() / (2 * len(clicks) * len(others))).item()


class DlrmLearner(Learner):
    def __init__(
        self, size: Size, numbers: int, tables: Sequence[int], fused: bool, device: torch.device, replay: bool = False
    ) -> None:
        torch.manual_seed(0)
        self.size, self.device, self.mixed = size, device, device.type == "cuda"
        with device:
            model: Any = (Dlrm if fused else PlainDlrm)(
                size, numbers, tables, torch.float16 if self.mixed else torch.float32
            )
            if ranks.count() > 1:
                model = HybridDlrm(model)
        self.model, layers = model, [*model.bottom.parameters(), *model.top.parameters()]
        self.scaler: torch.amp.GradScaler
        self.optimizers: list[Any]
        if fused:
            everyone = torch.distributed.group.WORLD if ranks.count() > 1 else None
            self.scaler = optim.GradScaler(device.type, 1024.0, enabled=self.mixed, process_group=everyone)
            sparse = optim.SparseSGD(model.embeddings.parameters(), in_backward=True, grad_scaler=self.scaler)
            self.optimizers = [optim.SGD(layers), sparse]
        else:
            self.scaler = torch.amp.GradScaler(device.type, 1024.0, enabled=self.mixed)
            self.optimizers = [torch.optim.SGD(layers, fused=True), torch.optim.SGD(model.embeddings.parameters())]
        self.trainers = [*self.optimizers, self.scaler]
        self._step = replayed(self._step_on, device) if replay else self._step_on

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.model, HybridDlrm):
            layers = {key: value for key, value in state["model"].items() if not key.startswith("embeddings.")}
            state["model"] = {"embeddings.weight": self.model.embeddings.whole_weight(), **layers}
        return state

    def _logits(self, batch: Clicks, *batch_sizes: Sequence[int]) -> Tensor:
        with torch.autocast(self.device.type, torch.float16, enabled=self.mixed):
            return self.model(batch.numbers, batch.ids, *batch_sizes).float()

    def train_step(self, batch: Clicks, step: int) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate(self.size, step)
        return self._step(batch.take(ranks.own_rows(self.size.batch)) if ranks.count() > 1 else batch)

    def _step_on(self, own: Clicks) -> Tensor:
        logits = self._logits(own, ranks.shares(self.size.batch)) if ranks.count() > 1 else self._logits(own)
        loss = ranks.weighed(F.binary_cross_entropy_with_logits(logits, own.labels), self.size.batch)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def predict(self, batch: Clicks) -> Tensor:
        return self._logits(batch).sigmoid()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Clicks]) -> dict[str, float]:
        pairs = [(self._logits(batch), batch.labels) for batch in batches]
        logits, labels = map(torch.cat, zip(*pairs, strict=True))
        return {
            "loss": F.binary_cross_entropy_with_logits(logits, labels).item(),
            "AUC": area_under_curve(logits, labels),
        }


def table_sizes(size: Size, source: ClickRows) -> list[int]:
    return [min(rows or size.table_rows, size.table_rows) for rows in source.cardinalities]


def _with_schedule(options: Options) -> Options:
    """NVIDIA's schedule is for a run on real clicks that outlasts its warm-up."""
    is_long = options.data is not None and (options.steps or 0) > _NVIDIA.warmup_steps
    if is_long or options.size == "tiny" or options.is_resumed:
        return options
    return options._replace(lr=options.lr or _SHORT_RUN_LR, warmup=options.warmup or _SHORT_RUN_WARMUP)


class DlrmRecipe:
    unit, last_learning_step = "samples", _DECAY_END

    def __init__(self, options: Options, table_rows: int | None, counts_are_raw: bool, device: torch.device) -> None:
        options, default, self.device = _with_schedule(options), SIZES[options.size], device
        self.size: Size = options.resized(default)._replace(table_rows=table_rows or default.table_rows)
        self.source: ClickSource
        if options.data is not None:
            self.source = click_sources.open_source(
                options.data, default.held_out, counts_are_raw, not options.held_out
            )
        elif options.held_out is None:
            self.source = SyntheticClicks(self.size.table_rows, default.held_out)
        else:
            raise InputError("--held-out needs --data: a model of synthetic clicks says nothing about a file")
        self._held_out: ClickRows = self.source
        self.notes = self.source.notes
        if options.held_out is not None:
            self._held_out = rows = click_sources.open_rows(options.held_out, counts_are_raw, needs_labels=True)
            if (rows.numbers, list(rows.cardinalities)) != (self.source.numbers, list(self.source.cardinalities)):
                raise InputError(f"{options.held_out} has other features than {options.data}")
            self.notes = [*self.notes, f"Holding out {options.held_out}.", *rows.notes]
        self.notes.append(f"The learning rate climbs to {self.size.peak_lr:g} over {self.size.warmup_steps:,} steps.")
        self.title = f"DLRM-{options.size} on {self.source.description}"
        self.settings: dict[str, Any] = {"recipe": "dlrm", "--data": self.source.digest, **options.settings(default)}
        self.settings |= {"--table-rows": self.size.table_rows, "--counts": None if counts_are_raw else "transformed"}
        self.steps, self.warmup_steps, self.batch = self.size.steps, self.size.warmup_steps, self.size.batch
        self.units_per_step, self.units_per_pass = self.size.batch, self.source.rows

    def learner(self, fused: bool) -> Learner:
        if not fused and ranks.count() > 1:
            raise InputError("--baseline runs on one rank only: plain torch cannot shard the tables")
        tables = table_sizes(self.size, self.source)
        return DlrmLearner(self.size, self.source.numbers, tables, fused, self.device, replay=fused)

    def batches(self, first_step: int) -> Iterator[Clicks]:
        return self.source.batches(self.size.batch, first_step - 1, self.device)

    def held_out(self) -> Iterator[Clicks]:
        batches = rebatched(self._held_out.parts(), max(self.size.batch, _FEWEST_EVALUATED))
        return (batch.to(self.device) for batch in batches)
