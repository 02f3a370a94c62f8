"""A text as byte tokens, and masked-language-model batches from it."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchweld._core.files import read_text
from torchweld._recipes.recipe import InputError

MASK_TOKEN = 256
VOCABULARY = 264  # The bytes and the mask, padded to a multiple of 8 for the matrix product.
MASKED_SHARE = 0.15
FEWEST_BYTES, MOST_MIB = 100, 1024


class Batch(NamedTuple):
    tokens: Tensor  # [batch, length], with some hidden.
    positions: Tensor  # Of the hidden tokens, counted through the whole batch.
    labels: Tensor

    def take(self, rows: slice) -> "Batch":
        positions, labels = (values.view(len(self.tokens), -1)[rows].flatten() for values in self[1:])
        return Batch(self.tokens[rows], positions - rows.start * self.tokens.shape[1], labels)


class Corpus(NamedTuple):
    train: Tensor
    held_out: Tensor
    digest: str
    notes: list[str]


def _bytes_of(text: str, source: object) -> bytearray:
    data = bytearray(text.strip().encode())
    if len(data) < FEWEST_BYTES:
        problem = f"has only {len(data)} bytes of text" if data else "is empty"
        raise InputError(f"{source} {problem}; training needs at least {FEWEST_BYTES} bytes")
    return data


def load_corpus(path: Path | None, held_out: Path | None, device: torch.device) -> Corpus:
    """The file, or Python's own manual. Without a file to hold out, its last tenth is."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values())
    else:
        text = read_text(path, MOST_MIB, InputError)
    data = _bytes_of(text, path)
    tokens, digest = torch.frombuffer(data, dtype=torch.uint8).to(device), hashlib.sha256(data).hexdigest()
    if held_out is None:
        split = len(tokens) * 9 // 10
        return Corpus(tokens[:split], tokens[split:], digest, [f"Reading {path}."] if path else [])
    other = _bytes_of(read_text(held_out, MOST_MIB, InputError), held_out)
    notes = [f"Reading {path or 'the Python manual'}, and holding out {held_out}."]
    return Corpus(tokens, torch.frombuffer(other, dtype=torch.uint8).to(device), digest, notes)


def sample_batch(text: Tensor, batch: int, length: int, seed: int) -> Batch:
    """Random windows. Of the tokens to predict, 80% are masked, 10% replaced at random and 10% left as they are."""
    device = text.device
    generator = torch.Generator(device).manual_seed(seed)
    starts = torch.randint(len(text), (batch, 1), generator=generator, device=device)
    tokens = text[(starts + torch.arange(length, device=device)) % len(text)].long()
    order = torch.rand(batch, length, generator=generator, device=device).argsort(1)
    positions = (
        order[:, : round(MASKED_SHARE * length)] + length * torch.arange(batch, device=device)[:, None]
    ).flatten()
    labels = tokens.flatten()[positions]
    fate = torch.rand(len(labels), generator=generator, device=device)
    shown = torch.where(fate < 0.8, MASK_TOKEN, torch.where(fate < 0.9, labels.roll(len(labels) // 2), labels))
    return Batch(tokens.flatten().scatter(0, positions, shown).view_as(tokens), positions, labels)
