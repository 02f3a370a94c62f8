"""Cross entropy over classes that are split across ranks."""

import pytest
import torch
from rank_support import Traffic, on_ranks, place, uneven
from support import DEVICE, HALF, randn, saved_tensors
from torch.testing import assert_close

from torchweld import functional
from torchweld._core.backend import use_kernels
from torchweld.distributed import vocab_parallel_cross_entropy


def compare(group, logits, target, own, first_class, **options):
    part, exact = logits[..., own].clone().requires_grad_(), logits.double().requires_grad_()
    loss = vocab_parallel_cross_entropy(part, target, logits.shape[-1], group, first_class=first_class, **options)
    expected = functional.cross_entropy(exact.movedim(-1, 1), target, **options)
    upstream = randn(*loss.shape)
    loss.backward(upstream.to(loss.dtype)), expected.backward(upstream.to(loss.dtype).double())
    assert_close([loss, part.grad], [expected.to(logits.dtype), exact.grad[..., own].to(logits.dtype)], equal_nan=True)


@on_ranks()
def test_equals_one_process(group):
    logits, target = randn(2, 4, 9) * 3 + 50, torch.tensor([[0, 8, -100, 7], [6, 3, 1, 8]], device=DEVICE)
    own, weight = uneven(group, 9)[1], torch.rand(9, device=DEVICE)
    for options in [
        {},
        {"reduction": "none", "label_smoothing": 0.2, "weight": weight},
        {"reduction": "sum", "label_smoothing": 0.1, "softcap": 60.0, "z_loss": 1e-3},
    ]:
        compare(group, logits, target, own, own.start, **options)
    compare(group, logits, torch.full_like(target, -100), own, own.start)
    compare(group, logits[:0], target[:0], own, own.start, reduction="sum")


@on_ranks(3)
def test_a_wide_half_vocabulary_with_one_rank_masked(group):
    rank = place(group)[0]
    logits, target = randn(3, 3301, dtype=HALF), torch.tensor([1101, 1100, 2201], device=DEVICE)
    own = slice(1101 * rank, 1101 * (rank + 1))
    compare(group, logits, target, own, None, label_smoothing=0.1, weight=torch.rand(3301, device=DEVICE))
    logits[:, 2202:] = -torch.inf
    compare(group, logits, target, own, None)


@on_ranks()
def test_one_small_collective(group):
    ranks, logits = place(group)[1], randn(5, 40, dtype=HALF, grad=True)
    with Traffic(group) as traffic, saved_tensors() as saved:
        loss = vocab_parallel_cross_entropy(
            logits, torch.arange(5, device=DEVICE), 40 * ranks, group, reduction="none", out_dtype=torch.float32
        )
        loss.sum().backward()
    assert traffic.calls == [("all_gather", 24 * 5 * (ranks - 1))]
    if use_kernels(logits):
        assert all(tensor.numel() < logits.numel() or tensor.dtype == HALF for tensor in saved)


@on_ranks(2)
def test_bad_input(group):
    logits, target = randn(2, 3), torch.tensor([0, 1], device=DEVICE)
    with pytest.raises(ValueError, match="this rank's 4 of 8 classes, got 3"):
        vocab_parallel_cross_entropy(logits, target, 8, group)
    with pytest.raises(ValueError, match="do not fit"):
        vocab_parallel_cross_entropy(logits, target, 6, group, first_class=4)
    for labels, first_class in [(target + 5, None), (target, 0)] if DEVICE.type == "cpu" else []:
        with pytest.raises(IndexError, match="no rank, or of several"):
            vocab_parallel_cross_entropy(logits, labels, 6, group, first_class=first_class)
