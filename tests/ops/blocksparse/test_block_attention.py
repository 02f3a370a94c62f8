"""Fused block-sparse attention, and its layouts."""

import pytest
import torch
import torch.nn.functional as F
from blocksparse_support import IRREGULAR, assert_agrees, elements
from support import DEVICE, HALF, assert_same, randn, saved_tensors, with_gradients

from torchweld import blocksparse, functional
from torchweld._core import random

pytestmark = pytest.mark.usefixtures("poison")


def check(flags, block, shape, keys, key_heads, dtype, is_causal=False, masked=False, lengths=None, p=0.0, scale=0.3):
    (batch, heads, queries, size), options = shape, {"is_causal": is_causal, "dropout_p": p, "scale": scale}
    visible = elements(flags, block)
    if masked:
        visible = visible & (torch.rand(visible.shape, device=DEVICE) < 0.6)
        options["block_masks"] = visible.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).transpose(-3, -2)[flags]
    visible = visible[..., :queries, :keys].tril(0 if is_causal else keys)
    if lengths is not None:
        options["key_lengths"] = torch.tensor(lengths, device=DEVICE)
        visible = visible & (torch.arange(keys, device=DEVICE) < options["key_lengths"].view(-1, 1, 1, 1))

    def exact(query, key, value):
        key, value = (tensor.repeat_interleave(heads // key_heads, 1) for tensor in (key, value))
        weights = (query @ key.mT * scale).masked_fill(~visible, -1e9).softmax(-1) * visible
        return (random.drop(weights, random.draw_seed(DEVICE), p, keys) if p else weights) @ value

    def ours(query, key, value):
        return functional.block_sparse_attention(query, key, value, flags, block_size=block, **options)

    sides = (queries, heads), (keys, key_heads), (keys, key_heads)
    assert_agrees(ours, exact, *(randn(batch, *side, size, dtype=dtype, grad=True).transpose(1, 2) for side in sides))


def test_every_option_together(backend):
    flags = torch.tensor([[[1, 1, 0], [1, 1, 0], [1, 1, 1]], [[0, 0, 1], [0, 0, 0], [1, 0, 1]]], dtype=torch.bool)
    check(flags, 16, (1, 2, 45, 12), 41, 1, HALF, is_causal=True, masked=True, lengths=[37], p=0.3)


def test_whole_blocks_with_an_empty_row_and_column(backend):
    check(IRREGULAR, 32, (1, 1, 96, 16), 128, 1, torch.float32, scale=-0.2)


def test_blocks_larger_than_a_tile(backend):
    check(torch.tensor([[True, True]]), 128, (1, 1, 128, 16), 140, 1, HALF, p=0.1)


def test_a_head_that_is_cut_into_slabs(backend):
    check(torch.tensor([[True]]), 16, (1, 1, 9, 136), 16, 1, torch.float32, scale=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize(("size", "dtype"), [(64, HALF), (128, HALF), (40, torch.float32), (300, HALF)])
def test_every_tiling(block, size, dtype):
    flags = torch.rand(4, 1024 // block, 1024 // block) < 0.4
    check(flags[0], block, (2, 4, 1024, size), 1024, 4, dtype, scale=size**-0.5)
    check(flags, block, (2, 4, 1020, size), 1011, 2, dtype, True, True, [700, 1011], 0.2, size**-0.5)


def test_padded_keys_are_never_read(backend):
    query, key = randn(2, 1, 5, 16, grad=True), randn(2, 1, 9, 16)
    key[0, :, 4:], key[1] = torch.nan, torch.nan
    lengths, flags = torch.tensor([4, 0], device=DEVICE), torch.ones(1, 1, dtype=torch.bool)
    out = functional.block_sparse_attention(query, key.requires_grad_(), key, flags, block_size=16, key_lengths=lengths)
    expected = F.scaled_dot_product_attention(query[0], key[0, :, :4], key[0, :, :4])
    padded = torch.stack([expected, torch.zeros_like(expected)])
    torch.testing.assert_close(with_gradients(out, query, key), with_gradients(padded, query, key))


@pytest.mark.kernels
def test_no_scores_are_kept_for_backward():
    query = randn(1, 1, 64, 16, dtype=HALF, grad=True)
    with saved_tensors() as saved:
        functional.block_sparse_attention(query, query, query, torch.ones(1, 1, dtype=torch.bool), block_size=64)
    assert max(tensor.numel() for tensor in saved) == query.numel()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 8}, "block_size must be one of 16"),
        ({"block_size": 32}, r"layout must have shape \(2, 2\)"),
        ({"layout": IRREGULAR.int()}, "layout must be a boolean tensor"),
        ({"block_masks": torch.ones(4, 8, 8, dtype=torch.bool)}, "block_masks must have shape"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    query, key = randn(1, 1, 48, 8), randn(1, 1, 64, 8)
    with pytest.raises((TypeError, ValueError), match=message):
        functional.block_sparse_attention(query, key, key, **{"layout": IRREGULAR, "block_size": 16, **options})


def test_patterns():
    def third_row(layout):
        return "".join(str(int(flag)) for flag in layout[2])

    assert third_row(blocksparse.local_layout(9, 2)) == "011100000"
    assert third_row(blocksparse.strided_layout(9, 3)) == "111111001"
    assert third_row(blocksparse.fixed_layout(9, 4)) == "111100010"
    assert third_row(blocksparse.global_layout(9, 1)) == "101000000"
    masks = blocksparse.block_masks(IRREGULAR, 8, lambda head, query, key: key <= query)
    assert_same(masks.sum((1, 2)).tolist(), [36, 0, 0, 36])


@pytest.mark.parametrize(("stride", "is_causal", "transposed"), [(1, True, False), (2, False, False), (2, False, True)])
def test_a_convolutional_layout_sees_a_convolutions_window(stride, is_causal, transposed):
    layout, masks = blocksparse.conv_layout(6, 10, 3, 8, stride=stride, is_causal=is_causal, transposed=transposed)
    windows = F.conv2d(torch.eye(60).view(60, 1, 6, 10), torch.ones(1, 1, 3, 3), None, stride, 1).flatten(1) > 0
    expected = windows if transposed else windows.t().tril(0 if is_causal else 60)
    found = torch.zeros(*layout.shape, 8, 8, dtype=torch.bool).index_put((layout,), masks)
    assert_same(found.transpose(1, 2).flatten(2).flatten(0, 1).nonzero(), expected.nonzero())
    assert masks.any((1, 2)).all()
