"""What is particular to sigmoid focal loss."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn

from torchweld import functional, nn


def with_gradient(loss, logits):
    upstream = torch.linspace(-1, 2, loss.numel(), device=DEVICE).view(loss.shape)
    return loss, torch.autograd.grad(loss, logits, upstream)[0]


@pytest.mark.parametrize(("alpha", "gamma", "reduction"), [(0.25, 2, "none"), (-1, 0, "mean"), (0.7, 1.5, "sum")])
def test_soft_dense_targets_follow_torchvision(alpha, gamma, reduction, backend, poison):
    theirs = pytest.importorskip("torchvision.ops").sigmoid_focal_loss
    logits, targets = (3 * randn(5, 7, 9)).requires_grad_(), randn(5, 7, 9).clamp(0, 1)
    losses = (
        nn.SigmoidFocalLoss(alpha, gamma, reduction)(logits, targets),
        theirs(logits, targets, alpha, gamma, reduction),
    )
    torch.testing.assert_close(*(with_gradient(loss, logits) for loss in losses))


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_class_ids_with_background_ignored_rows_and_smoothing(reduction, backend, poison):
    labels = torch.tensor([[2, -1, -2], [0, -2, 4]], device=DEVICE, dtype=torch.int32)
    logits, kept = randn(2, 3, 5), labels != -2
    logits[~kept] = torch.nan
    logits.requires_grad_()
    truth = (labels[kept][:, None] == torch.arange(5, device=DEVICE)).float()
    miss = (logits[kept].sigmoid() - truth).abs()
    entropy = F.binary_cross_entropy_with_logits(logits[kept], 0.8 * truth + 0.1, reduction="none")
    losses = entropy * miss**2 * (0.75 - 0.5 * truth)
    expected = losses.mean() if reduction == "mean" else torch.zeros_like(logits).index_put((kept,), losses)
    loss = functional.sigmoid_focal_loss(logits, labels, reduction=reduction, ignore_index=-2, label_smoothing=0.2)
    torch.testing.assert_close(with_gradient(loss, logits), with_gradient(expected, logits))


@pytest.mark.kernels
@pytest.mark.parametrize("classes", [1, 2, 3, 7, 12, 250, 2051])
def test_rows_that_start_anywhere_keep_their_own_labels(classes, poison):
    rows = 4100 // classes + 1
    labels = torch.randint(-2, classes, (rows,), device=DEVICE)
    labels[::3], labels[1::5] = -2, classes - 1
    labels[labels == -2] = ignored = classes + 5  # As a column, it would fall in the next row.
    logits = randn(rows, classes, grad=True)
    dense = (labels[:, None] == torch.arange(classes, device=DEVICE)).double()
    expected = functional.sigmoid_focal_loss(logits.double(), dense).float() * (labels != ignored)[:, None]
    loss = functional.sigmoid_focal_loss(logits, labels, ignore_index=ignored)
    torch.testing.assert_close(with_gradient(loss, logits), with_gradient(expected, logits))


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_extreme_logits_keep_their_digits(gamma, backend):
    logits = torch.tensor([-500.0, -20.0, 20.0, 500.0], device=DEVICE, requires_grad=True)
    exact = logits.detach().double().requires_grad_()
    expected = torch.logaddexp(exact, torch.zeros_like(exact)) * exact.sigmoid() ** gamma
    loss = functional.sigmoid_focal_loss(logits, torch.zeros_like(logits), -1, gamma)
    wanted = [result.float() for result in with_gradient(expected, exact)]
    torch.testing.assert_close(list(with_gradient(loss, logits)), wanted, rtol=1e-5, atol=1e-36)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
@pytest.mark.parametrize("label", [3, -2])
def test_a_label_of_no_class_is_reported(label, backend):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        functional.sigmoid_focal_loss(randn(2, 3), torch.tensor([0, label]))


@pytest.mark.parametrize("options", [{"alpha": 1.5}, {"gamma": -1}, {"reduction": "max"}, {"label_smoothing": 2}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must"):
        functional.sigmoid_focal_loss(randn(2, 3), randn(2, 3), **options)
