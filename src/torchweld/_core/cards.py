"""What a device's card can do. Every choice that depends on the card asks here, so a test can stand in another."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchweld._core.versions import constant_under_compile

KIB = 1024


class Card(NamedTuple):
    """Cache a choice on the card or on its fields, never on the device, whose card a test may replace."""

    name: str
    capability: int  # 90 for sm_90.
    shared_memory: int  # The bytes that one block may use.
    multiprocessors: int
    is_rocm: bool = False

    @property
    def has_bf16(self) -> bool:
        """Whether it multiplies bf16 in hardware. Older cards can still store and convert it."""
        return self.is_rocm or self.capability >= 80

    @property
    def has_fast_dot(self) -> bool:
        """Whether Triton uses its tensor cores. Below sm_80, `tl.dot` builds as scalar multiply-adds."""
        return self.is_rocm or self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        """Whether it multiplies e4m3 and e5m2 in hardware."""
        return not self.is_rocm and self.capability >= 89


# One card for each of the capabilities that people train on.
KNOWN_CARDS = {
    card.capability: card
    for card in [
        Card("V100", 70, 96 * KIB, 80),
        Card("T4", 75, 64 * KIB, 40),
        Card("A100", 80, 163 * KIB, 108),
        Card("RTX 3090", 86, 99 * KIB, 82),
        Card("L4", 89, 99 * KIB, 58),
        Card("H100", 90, 227 * KIB, 132),
        Card("B200", 100, 227 * KIB, 148),
        Card("RTX 5090", 120, 99 * KIB, 170),
    ]
}
# Triton's interpreter gets an H100's tiles, and runs one program at a time.
_INTERPRETER = KNOWN_CARDS[90]._replace(name="CPU", multiprocessors=1)
_STAND_INS: list[Card] = []


@functools.cache
def _installed(device: torch.device) -> Card:
    if device.type != "cuda":
        return _INTERPRETER
    found, is_rocm = torch.cuda.get_device_properties(device), torch.version.hip is not None
    shared_memory = found.shared_memory_per_block if is_rocm else found.shared_memory_per_block_optin
    return Card(found.name, 10 * found.major + found.minor, shared_memory, found.multi_processor_count, is_rocm)


@constant_under_compile
def card_of(device: torch.device) -> Card:
    return _STAND_INS[-1] if _STAND_INS else _installed(device)


@contextlib.contextmanager
def standing_in(card: Card) -> Iterator[None]:
    """Meanwhile every device, the CPU included, is described as this card."""
    _STAND_INS.append(card)
    try:
        yield
    finally:
        _STAND_INS.pop()
