"""What is particular to cross entropy."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICE, HALF, assert_same, randn, run_python, saved_tensors

from torchweld import functional, nn


def labels(classes, *shape):
    return torch.randint(classes, shape, device=DEVICE)


def assert_equals_torch(input, target, **options):
    results = []
    for function in (functional.cross_entropy, F.cross_entropy):
        leaf = input.detach().requires_grad_()
        loss = function(leaf, target, **options)
        upstream = torch.linspace(-1, 2, loss.numel(), device=DEVICE).view_as(loss)
        results.append([loss, *torch.autograd.grad(loss, leaf, upstream)])
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_every_option_of_torch(reduction, weighted, label_smoothing, ignore_index, backend):
    target = labels(11, 9)
    target[::4] = ignore_index
    weight = torch.rand(11, device=DEVICE) if weighted else None
    options = {"reduction": reduction, "label_smoothing": label_smoothing, "ignore_index": ignore_index}
    assert_equals_torch(randn(9, 11), target, weight=weight, **options)


@given(st.integers(1, 4), st.integers(1000, 9000), st.integers(0, 9), st.integers(0, 9))
def test_rows_at_any_alignment_with_labels_at_their_ends(rows, classes, offset, gap):
    torch.manual_seed(classes)
    input = randn(rows, offset + classes + gap)[:, offset : offset + classes]
    target = torch.tensor([0, classes - 1, 7, classes - 8][:rows], device=DEVICE)
    assert_equals_torch(input, target, reduction="none")


@pytest.mark.parametrize(
    ("input", "target"),
    [
        (lambda: randn(7), lambda: labels(7)),
        (lambda: randn(3, 1), lambda: labels(1, 3)),
        (lambda: randn(2, 5, 1100).transpose(1, 2), lambda: labels(1100, 2, 5)),
        (lambda: randn(2, 6, 40)[:, :-1].transpose(1, 2), lambda: labels(40, 2, 6)[:, 1:]),
        (lambda: randn(2, 6, 3, 4).to(memory_format=torch.channels_last), lambda: labels(6, 2, 3, 4)),
        (lambda: randn(4, 6), lambda: labels(6, 4).byte()),
        (lambda: randn(4, 6), lambda: randn(4, 6).softmax(1)),
    ],
)
def test_every_shape_of_torch(input, target, backend):
    assert_equals_torch(input(), target(), reduction="none")


@pytest.mark.parametrize("classes", [5, 1500])
def test_every_label_ignored(classes, backend, poison):
    assert_equals_torch(randn(4, classes), torch.full((4,), -100, device=DEVICE))


@pytest.mark.parametrize("classes", [9, 9000])
def test_masked_classes_and_garbage_in_ignored_rows(classes, backend):
    input, target = randn(3, classes), torch.tensor([classes - 1, -100, classes - 2], device=DEVICE)
    input[:, : classes - 3] = -torch.inf
    assert_equals_torch(input, target)
    expected = functional.cross_entropy(input, target)
    input[1] = torch.nan
    loss = functional.cross_entropy(input.requires_grad_(), target)
    loss.backward()
    assert_same(loss, expected)
    assert not input.grad[1].any()


def test_logits_that_the_op_before_saved_stay_intact(backend):
    input, target = randn(4, 1200, grad=True), labels(1200, 4)
    grads = [
        torch.autograd.grad(loss(input.tanh(), target), input) for loss in (functional.cross_entropy, F.cross_entropy)
    ]
    torch.testing.assert_close(*grads)


@pytest.mark.kernels
def test_no_copy_of_the_logits_is_kept():
    input = randn(4, 1200, dtype=HALF, grad=True)
    with saved_tensors() as saved:
        functional.cross_entropy(input, labels(1200, 4))
    assert [tensor.data_ptr() for tensor in saved if tensor.numel() > 100] == [input.data_ptr()]


@pytest.mark.parametrize("label", [5, -1])
def test_a_label_out_of_range_is_reported(label, backend):
    if DEVICE.type == "cpu":
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            functional.cross_entropy(randn(2, 5), torch.tensor([0, label]), randn(5))
        return
    # A device-side assert ends the process's use of the GPU.
    call = f"cross_entropy(torch.ones(2, 5).cuda(), torch.tensor([0, {label}]).cuda()).item()"
    result = run_python("-c", f"import torch; from torchweld.functional import *; {call}", TORCHWELD_BACKEND=backend)
    assert "device-side assert" in result.stderr


def test_module_is_torchs_twin(backend):
    ours, theirs = (
        library.CrossEntropyLoss(torch.rand(6, device=DEVICE), label_smoothing=0.1) for library in (nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    input, target = randn(5, 6), labels(6, 5)
    torch.testing.assert_close(ours(input, target), theirs(input, target))


@pytest.mark.parametrize(
    "options", [{"reduction": "max"}, {"label_smoothing": 2.0}, {"softcap": 0.0}, {"z_loss": -1.0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        functional.cross_entropy(randn(2, 3), labels(3, 2), **options)
