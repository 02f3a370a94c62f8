"""Random bits as a pure function of a seed and a position, in plain torch. `kernels.random_bits` gives the same."""

import torch
from torch import Tensor

from torchweld._core.portable import is_recording

RANDOM_VALUES = 1 << 16
# Seven rounds are the fewest with which Philox4x32 passes BigCrush (Salmon et al., 2011).
PHILOX_ROUNDS = 7
WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """A seed from torch's generator. It stays on the device, so checkpointing and graph replay treat it rightly."""
    return torch.randint(0, 1 << 62, (), dtype=torch.int64, device=device)


def random_bits(seed: Tensor, rows: int, width: int, stream: int = 0, first_row: int = 0) -> Tensor:
    """`[rows, width]` uniform integers below `RANDOM_VALUES`. One Philox counter serves eight adjacent columns."""
    groups = (width + 7) // 8
    counter = torch.arange(first_row * groups, (first_row + rows) * groups, device=seed.device)
    words = [counter & WORD, counter >> 32, torch.full_like(counter, stream), torch.zeros_like(counter)]
    key_low, key_high = seed & WORD, (seed >> 32) & WORD
    for _ in range(PHILOX_ROUNDS):
        first, second = words[2] * 0xCD9E8D57, words[0] * 0xD2511F53
        words = [
            ((first >> 32) & WORD) ^ words[1] ^ key_low,
            first & WORD,
            ((second >> 32) & WORD) ^ words[3] ^ key_high,
            second & WORD,
        ]
        key_low, key_high = (key_low + 0x9E3779B9) & WORD, (key_high + 0xBB67AE85) & WORD
    halves = torch.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], dim=1)
    return halves.view(rows, groups * 8)[:, :width]


def dropout_levels(p: float) -> tuple[int, float]:
    """The random value below which an element is dropped, and the factor on those that are kept."""
    return round(p * RANDOM_VALUES), 1.0 / (1.0 - p) if p < 1.0 else 0.0


def drop(values: Tensor, seed: Tensor, p: float, width: int) -> Tensor:
    """Dropout on `values` seen as rows of `width` elements. A tracer gets torch's own."""
    if is_recording():
        return torch.nn.functional.dropout(values, p)
    threshold, factor = dropout_levels(p)
    keep = random_bits(seed, values.numel() // max(width, 1), width) >= threshold
    return torch.where(keep.reshape(values.shape), values * factor, 0.0)
