"""What the tests of FP8 share."""

import pytest

from torchweld._ops.dense.experts import fp8_choice
from torchweld._ops.dense.fp8 import api


def let_any_experts_take_fp8(monkeypatch):
    for limit in ("BREAK_EVEN", "FEWEST_ROWS", "FEWEST_FLOPS"):
        monkeypatch.setattr(fp8_choice, limit, 0)


@pytest.fixture
def narrow_fp8(monkeypatch):
    """Layers and experts of any size take FP8."""
    let_any_experts_take_fp8(monkeypatch)
    monkeypatch.setattr(api, "BREAK_EVEN", 0)


def assert_as_accurate(ours, tensorwise, exact, chance=1.15):
    """The two round different values, so in a small tensor either may be ahead by `chance`."""
    for index, (actual, yardstick, wanted) in enumerate(zip(ours, tensorwise, exact, strict=True)):
        error, allowed = ((one.double() - wanted).norm().item() for one in (actual, yardstick))
        assert error <= chance * allowed + 4e-3 * wanted.norm().item(), f"result {index}: {error / allowed:.2f} times"
