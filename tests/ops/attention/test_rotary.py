"""What is particular to rotary embedding."""

import pytest
import torch
from support import DEVICE, randn

from torchweld import functional, nn


@pytest.mark.parametrize("interleaved", [False, True])
def test_equals_multiplying_complex_pairs(interleaved, backend, poison):
    input = randn(2, 5, 3, 14)
    out = nn.RotaryEmbedding(12, 100.0, interleaved=interleaved)(input)
    first, second = (slice(0, 12, 2), slice(1, 12, 2)) if interleaved else (slice(0, 6), slice(6, 12))
    angles = torch.arange(5, device=DEVICE)[:, None, None] * 100.0 ** (-torch.arange(6, device=DEVICE) / 6)
    expected = torch.complex(input[..., first], input[..., second]) * torch.polar(torch.ones_like(angles), angles)
    torch.testing.assert_close(
        [out[..., first], out[..., second], out[..., 12:]], [expected.real, expected.imag, input[..., 12:]]
    )


def test_positions_restart_in_each_packed_sequence(backend):
    module, input = nn.RotaryEmbedding(8), randn(9, 2, 8)
    out = module(input, cu_seqlens=torch.tensor([0, 4, 4, 5, 8], device=DEVICE))
    torch.testing.assert_close(out, torch.cat([module(part) for part in input.split([4, 1, 3, 1])]))


def test_two_dimensions(backend):
    input, by_row, by_column = randn(2, 3, 4, 2, 16, grad=True), randn(5, 8), randn(4, 8)
    out = functional.rotary_2d(input, by_row.cos(), by_row.sin(), by_column.cos(), by_column.sin())
    halves = (
        functional.rotary(input[..., :8], by_row[:3, None, None]),
        functional.rotary(input[..., 8:], by_column[:, None]),
    )
    upstream = torch.randn_like(out)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, input, upstream)] for y in (out, torch.cat(halves, -1))))


@pytest.mark.kernels
def test_the_layout_is_kept_and_a_vector_is_taken():
    input = randn(2, 5, 3, 8).transpose(1, 2)
    assert functional.rotary(input, randn(5, 8)).stride() == input.stride()
    torch.testing.assert_close(functional.rotary(input[0, 0, 0], torch.zeros(8, device=DEVICE)), input[0, 0, 0])


@pytest.mark.parametrize("table", [(5, 3), (5, 10), (4, 8)])
def test_tables_that_do_not_fit_are_named(table):
    with pytest.raises(ValueError, match="cos must"):
        functional.rotary(randn(5, 8), randn(*table))
