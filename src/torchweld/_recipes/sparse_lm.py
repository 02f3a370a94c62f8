"""A byte-level language model, as a sparse transformer or a small-world LSTM.

The twin computes the same with torch's dense layers under masks, so the two have the same losses.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchweld import blocksparse, functional, nn, optim
from torchweld._ops.blocksparse.matmul.reference import to_dense
from torchweld._ops.dense.fp8.api import Last
from torchweld._ops.dense.fp8.autograd import ActivationForm
from torchweld._ops.dense.fp8.modules import fp8_linear, layer_norm_of, takes_fp8
from torchweld._recipes import precision, ranks
from torchweld._recipes.recipe import InputError, Learner, Options, replayed
from torchweld._recipes.text import load_corpus


class Size(NamedTuple):
    layers: int
    width: int
    batch: int
    length: int
    block: int
    reach: int  # In blocks: the stride of the transformer's attention, or an LSTM block's neighbours on each side.
    peak_lr: float
    warmup_steps: int = 50
    fp8: bool = False


SIZES = {
    "transformer": {
        "tiny": Size(layers=2, width=64, batch=8, length=128, block=16, reach=3, peak_lr=6e-3),
        "base": Size(layers=12, width=768, batch=4, length=4096, block=64, reach=8, peak_lr=4e-4),
        "large": Size(layers=24, width=1024, batch=2, length=8192, block=64, reach=12, peak_lr=2e-4),
    },
    "lstm": {
        "tiny": Size(layers=1, width=128, batch=32, length=32, block=16, reach=1, peak_lr=1e-2),
        "base": Size(layers=1, width=4096, batch=128, length=128, block=32, reach=4, peak_lr=2e-3),
        "large": Size(layers=1, width=8192, batch=128, length=128, block=32, reach=6, peak_lr=1e-3),
    },
}
_BYTES, _HEAD_SIZE, _LSTM_INPUTS, _HELD_OUT_BATCHES, _LONGEST_PREDICTION = 256, 64, 64, 16, 64


class _Block(torch.nn.Module):
    def __init__(self, size: Size, library: Any) -> None:
        super().__init__()
        self.norms = torch.nn.ModuleList(library.LayerNorm(size.width) for _ in range(2))
        self.split, self.merge = torch.nn.Linear(size.width, 3 * size.width), torch.nn.Linear(size.width, size.width)
        self.up, self.down = torch.nn.Linear(size.width, 4 * size.width), torch.nn.Linear(4 * size.width, size.width)

    def forward(self, hidden: Tensor, attend: Any) -> Tensor:
        heads = self.split(self.norms[0](hidden)).unflatten(2, (3, -1, _HEAD_SIZE)).unbind(2)
        hidden = hidden + self.merge(_context(attend, heads))
        return hidden + self.down(F.gelu(self.up(self.norms[1](hidden))))


def _context(attend: Any, heads: Iterable[Tensor]) -> Tensor:
    return attend(*(part.transpose(1, 2) for part in heads)).transpose(1, 2).flatten(2)


class _Fp8Block(_Block):
    def forward(self, hidden: Tensor, attend: Any) -> Tensor:
        norms: Any = self.norms
        options: Any = {"widths": [hidden.shape[2]] * 3, "one_product": True, "norm": layer_norm_of(norms[0])}
        *heads, hidden = fp8_linear(self, hidden, self.split.weight, self.split.bias, returns_input=True, **options)
        context = _context(attend, (part.unflatten(2, (-1, _HEAD_SIZE)) for part in heads))
        if takes_fp8(context, self.merge.weight, quietly=True):
            (merged,) = fp8_linear(self, context, self.merge.weight, self.merge.bias, keeps_input=True)
        else:
            merged = self.merge(context)
        last, norm = (
            Last(ActivationForm("gelu", False), self.down.weight, self.down.bias),
            layer_norm_of(norms[1], hidden),
        )
        branch, hidden = fp8_linear(self, merged, self.up.weight, self.up.bias, last, norm=norm, returns_input=True)
        return hidden + branch


class _Transformer(torch.nn.Module):
    visible: Tensor

    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        library: Any = nn if fused else torch.nn
        self.block_size, self.fused = size.block, fused
        self.embedding = torch.nn.Embedding(_BYTES, size.width)
        self.position = torch.nn.Parameter(0.1 * torch.randn(size.length, size.width))
        block = _Fp8Block if fused and size.fp8 else _Block
        self.blocks = torch.nn.ModuleList(block(size, library) for _ in range(size.layers))
        self.norm = library.LayerNorm(size.width)
        visible = blocksparse.strided_layout(size.length // size.block, size.reach)
        if not fused:
            visible = visible.repeat_interleave(size.block, 0).repeat_interleave(size.block, 1).tril()
        self.register_buffer("visible", visible, persistent=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self.fused:
            return F.scaled_dot_product_attention(query, key, value, self.visible)
        return functional.block_sparse_attention(
            query, key, value, self.visible, block_size=self.block_size, is_causal=True
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens) + self.position
        for block in self.blocks:
            hidden = block(hidden, self._attend)
        return self.norm(hidden)


class _MaskedLSTM(torch.nn.LSTM):
    """Torch's, whose recurrent weight stays zero outside a layout. It also loads the sparse layer's state."""

    present: Tensor

    def __init__(self, size: Size, layout: Tensor) -> None:
        super().__init__(_LSTM_INPUTS, size.width, batch_first=True)
        present = layout.repeat(4, 1).repeat_interleave(size.block, 0).repeat_interleave(size.block, 1)
        self.register_buffer("present", present, persistent=False)
        self.get_parameter("weight_hh_l0").register_hook(lambda grad: grad * self.present)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *reports: Any) -> None:
        if (layout := state_dict.pop(prefix + "layout", None)) is not None:
            name = prefix + "weight_hh_l0"
            state_dict[name] = to_dense(state_dict[name], blocksparse.BlockLayout(layout))
        super()._load_from_state_dict(state_dict, prefix, *reports)


class _SmallWorld(torch.nn.Module):
    def __init__(self, size: Size, fused: bool) -> None:
        super().__init__()
        layout = blocksparse.watts_strogatz_layout(size.width // size.block, size.reach, 0.2)
        self.embedding = torch.nn.Embedding(_BYTES, _LSTM_INPUTS)
        self.lstm = (
            nn.LSTM(_LSTM_INPUTS, size.width, batch_first=True, layout=layout, block_size=size.block)
            if fused
            else _MaskedLSTM(size, layout)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.lstm(self.embedding(tokens))[0]


class _LanguageModel(torch.nn.Module):
    def __init__(self, kind: str, size: Size, fused: bool) -> None:
        super().__init__()
        self.body = _Transformer(size, fused) if kind == "transformer" else _SmallWorld(size, fused)
        self.head = torch.nn.Linear(size.width, _BYTES)
        self.loss = nn.CrossEntropyLoss() if fused else torch.nn.CrossEntropyLoss()

    def forward(self, windows: Tensor) -> Tensor:
        with precision.autocast(windows.device):
            return self.loss(self.head(self.body(windows[:, :-1])).flatten(0, 1), windows[:, 1:].flatten())


class SparseLmLearner(Learner):
    model: _LanguageModel

    def __init__(self, kind: str, size: Size, fused: bool, device: torch.device) -> None:
        torch.manual_seed(0)
        self.size, self.fused, self.model = size, fused, _LanguageModel(kind, size, fused).to(device)
        self._parallel, params = ranks.data_parallel(self.model), self.model.parameters()
        optimizer = optim.AdamW(params, max_grad_norm=1.0) if fused else torch.optim.AdamW(params, fused=True)
        self._updater = precision.Updater(optimizer, fused, device)
        self.trainers = self._updater.trainers
        self._learn = replayed(self._learn_from, device) if fused else self._learn_from

    def train_step(self, batch: Tensor, step: int) -> Tensor:
        share = min(step / self.size.warmup_steps, (self.size.warmup_steps / step) ** 0.25)
        self.trainers[0].param_groups[0]["lr"] = self.size.peak_lr * share
        return self._learn(batch)

    def _learn_from(self, batch: Tensor) -> Tensor:
        loss = ranks.weighed(self._parallel(batch[ranks.own_rows(len(batch))]), len(batch))
        self._updater.learn_from(loss)
        return loss.detach()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Tensor]) -> dict[str, float]:
        return {"loss": torch.stack(list(map(self.model, batches))).mean().item()}

    @torch.no_grad()
    def predict(self, lines: Sequence[str]) -> Iterator[str]:
        """How each line most likely goes on, byte by byte, up to its end."""
        length, device = self.size.length, self.model.head.weight.device
        for first in range(0, len(lines), self.size.batch):
            texts = [bytearray(f"\n{line}".encode()[-length:]) for line in lines[first : first + self.size.batch]]
            starts, unfinished = list(map(len, texts)), texts
            for _ in range(_LONGEST_PREDICTION):
                # The model is causal, so the padding after a text changes nothing.
                tokens = torch.tensor([list(text[-length:].ljust(length)) for text in unfinished], device=device)
                lasts = [min(len(text), length) - 1 for text in unfinished]
                hidden = self.model.body(tokens)[list(range(len(lasts))), lasts]
                for text, byte in zip(unfinished, self.model.head(hidden).argmax(1).tolist(), strict=True):
                    text.append(byte)
                if not (unfinished := [text for text in unfinished if not text.endswith(b"\n")]):
                    break
            for text, start in zip(texts, starts, strict=True):
                yield text[start:].removesuffix(b"\n").decode(errors="replace")


class SparseLmRecipe:
    unit, last_learning_step = "tokens", None

    def __init__(self, options: Options, kind: str, device: torch.device) -> None:
        if options.fp8 and kind != "transformer":
            raise InputError("--fp8 is for --model transformer only")
        self.corpus, self.kind, self.device = load_corpus(options.data, options.held_out, device), kind, device
        self.size: Size = options.resized(default := SIZES[kind][options.size])
        name = "sparse transformer" if kind == "transformer" else "small-world LSTM"
        self.title = f"a {options.size} {name} on {len(self.corpus.train):,} bytes of text"
        self.settings: dict[str, Any] = {"recipe": "sparse-lm", "--data": self.corpus.digest, "--model": kind}
        self.settings |= options.settings(default)
        self.steps, self.warmup_steps = 300 if options.size == "tiny" else 1000, self.size.warmup_steps
        self.batch, self.notes = self.size.batch, self.corpus.notes
        if options.fp8:
            self.size, self.notes = precision.with_fp8(self.size, self.notes, device)
        self.units_per_step, self.units_per_pass = self.size.batch * self.size.length, len(self.corpus.train)

    def learner(self, fused: bool) -> Learner:
        return SparseLmLearner(self.kind, self.size, fused, self.device)

    def _windows(self, text: Tensor, seed: int) -> Tensor:
        starts = torch.randint(len(text), (self.batch, 1), generator=torch.Generator().manual_seed(seed))
        return text[
            (starts.to(self.device) + torch.arange(self.size.length + 1, device=self.device)) % len(text)
        ].long()

    def batches(self, first_step: int) -> Iterator[Tensor]:
        return (self._windows(self.corpus.train, step) for step in itertools.count(first_step))

    def held_out(self) -> list[Tensor]:
        return [self._windows(self.corpus.held_out, seed) for seed in range(_HELD_OUT_BATCHES)]
