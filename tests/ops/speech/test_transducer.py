"""What is particular to the transducer loss and joint."""

import itertools

import pytest
import torch
from support import DEVICE, randn, saved_tensors

from torchweld import functional, nn

FRAMES, COUNTS, CLASSES = [4, 1, 3, 2], [2, 3, 0, 1], 5


def problem():
    """With NaN and bad labels in all the padding."""
    logits, targets = randn(4, 5, 4, CLASSES), torch.randint(1, CLASSES, (4, 3), device=DEVICE)
    for sample, (frames, count) in enumerate(zip(FRAMES, COUNTS, strict=True)):
        logits[sample, frames:], logits[sample, :, count + 1 :], targets[sample, count:] = torch.nan, torch.nan, -7
    return logits.requires_grad_(), targets, torch.tensor(FRAMES, device=DEVICE), torch.tensor(COUNTS, device=DEVICE)


def sum_over_alignments(logits, targets, normalize=True, fastemit=0.0):
    losses = []
    for sample, (frames, count) in enumerate(zip(FRAMES, COUNTS, strict=True)):
        scores = logits[sample, :frames, : count + 1].double()
        scores, paths = scores.log_softmax(-1) if normalize else scores, []
        for emitted_at in itertools.combinations_with_replacement(range(frames), count):
            labels = sum((scores[t, u, targets[sample, u]] for u, t in enumerate(emitted_at)), scores.new_zeros(()))
            blanks = sum(scores[t, sum(at <= t for at in emitted_at), 0] for t in range(frames))
            paths.append(blanks + labels + fastemit * (labels - labels.detach()))
        losses.append(-torch.stack(paths).logsumexp(0))
    return torch.stack(losses).float()


def with_gradient(losses, logits):
    return losses, torch.autograd.grad(losses, logits, torch.tensor([1.0, -2.0, 0.5, 3.0], device=DEVICE))[0]


@pytest.mark.parametrize(("normalize", "fastemit"), [(True, 0.0), (True, 0.3), (False, 0.0)])
def test_equals_the_sum_over_all_alignments(normalize, fastemit, backend, poison):
    logits, *rest = problem()
    losses = nn.RNNTLoss(0, -1, "none", normalize, fastemit_lambda=fastemit)(logits, *rest)
    expected = sum_over_alignments(logits, rest[0], normalize, fastemit)
    torch.testing.assert_close(with_gradient(losses, logits), with_gradient(expected, logits))


def test_packed_logits_with_spare_rows(backend, poison):
    logits, *rest = problem()
    rows = [logits[sample, :t, : u + 1].flatten(0, 1) for sample, (t, u) in enumerate(zip(FRAMES, COUNTS, strict=True))]
    spare = randn(3, CLASSES, grad=True)
    losses = functional.rnnt_loss(torch.cat([*rows, spare]), *rest, blank=0, reduction="none", max_logit_length=6)
    assert not torch.autograd.grad(losses.sum(), spare, retain_graph=True)[0].any()
    torch.testing.assert_close(
        with_gradient(losses, logits), with_gradient(sum_over_alignments(logits, rest[0]), logits)
    )


def test_each_samples_gradient_is_clamped_before_the_mean(backend):
    logits, *rest = problem()
    loss, expected = functional.rnnt_loss(logits, *rest, blank=0, clamp=0.2), sum_over_alignments(logits, rest[0])
    torch.testing.assert_close(loss, expected.mean())
    wanted = torch.autograd.grad(expected.sum(), logits)[0].clamp(-0.2, 0.2) / 4
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], wanted)


def test_a_label_that_one_frame_forbids(backend):
    logits, *rest = problem()
    logits.detach()[0, 1, 0, rest[0][0, 0]] = -torch.inf
    losses = functional.rnnt_loss(logits, *rest, blank=0, reduction="none")
    expected = sum_over_alignments(logits.clamp(min=-1e4), rest[0])
    torch.testing.assert_close(with_gradient(losses, logits), with_gradient(expected, logits))


@pytest.mark.kernels
def test_a_long_lattice_keeps_its_gradients_digits():
    logits, targets = (5 * randn(1, 120, 41, 4)).requires_grad_(), torch.randint(3, (1, 40), device=DEVICE)
    lengths = torch.tensor([[120], [40]], device=DEVICE)
    grads = [
        torch.autograd.grad(functional.rnnt_loss(x, targets, *lengths), logits)[0] for x in (logits, logits.double())
    ]
    torch.testing.assert_close(*grads, rtol=0, atol=5e-6)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
@pytest.mark.parametrize(
    ("position", "value", "name"),
    [(1, CLASSES, "targets"), (2, 0, "logit_lengths"), (2, 6, "logit_lengths"), (3, 4, "target_lengths")],
)
def test_bad_lengths_and_labels_are_named(position, value, name):
    arguments = problem()
    arguments[position][0] = value
    with pytest.raises(ValueError, match=f"^{name} must"):
        functional.rnnt_loss(*arguments)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device assert ends the process's use of the GPU")
def test_too_few_packed_rows_are_refused():
    with pytest.raises(ValueError, match="must be a packed row for each"):
        functional.rnnt_loss(randn(22, CLASSES), *problem()[1:], max_logit_length=4)


@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
@pytest.mark.sampled(one_in=2)
def test_a_packed_joint_is_the_padded_one_without_its_padding(activation, backend, poison):
    encoder, decoder = randn(4, 5, 300), randn(4, 4, 300)
    frames, columns = torch.tensor(FRAMES, device=DEVICE), torch.tensor(COUNTS, device=DEVICE) + 1
    encoder[:, 4], decoder[2, 1:] = torch.nan, torch.nan
    states, joint, results = (
        (encoder.requires_grad_(), decoder.requires_grad_()),
        nn.TransducerJoint(activation=activation, dropout=0.3),
        [],
    )
    for rows in (None, 25):
        torch.manual_seed(1)
        out = joint(*states, frames, columns, packed_rows=rows)
        if rows is None:
            parts = [
                out[sample, :t, :u].flatten(0, 1) for sample, (t, u) in enumerate(zip(frames, columns, strict=True))
            ]
            out = torch.cat([*parts, out.new_zeros(2, 300)])
        results.append([out, *torch.autograd.grad(out, states, torch.randn_like(out))])
    torch.testing.assert_close(*results)


def test_a_joint_in_evaluation_with_no_lengths_is_a_sum(backend):
    encoder, decoder = randn(2, 3, 7), randn(2, 4, 7)
    out = nn.TransducerJoint(dropout=0.5).eval()(encoder, decoder)
    torch.testing.assert_close(out, encoder[:, :, None] + decoder[:, None])


@pytest.mark.parametrize(("packed_rows", "chunk_rows", "bias"), [(None, 23, True), (25, 7, False)])
def test_one_call_equals_the_three_in_runs_of_any_length(packed_rows, chunk_rows, bias, backend, poison):
    _, targets, frames, counts = problem()
    encoder, decoder, head = randn(4, 5, 9), randn(4, 4, 9), torch.nn.Linear(9, CLASSES, bias, DEVICE)
    encoder[:, 4], decoder[2, 1:] = torch.nan, torch.nan
    wanted = [encoder.requires_grad_(), decoder.requires_grad_(), *head.parameters()]
    joint, loss = {"activation": "silu", "dropout_p": 0.3}, {"blank": 0, "clamp": 0.4, "fastemit_lambda": 0.1}
    torch.manual_seed(1)
    ours = functional.joint_rnnt_loss(
        encoder, decoder, head.weight, targets, frames, counts,
        linear_bias=head.bias, packed_rows=packed_rows, chunk_rows=chunk_rows, **joint, **loss,
    )  # fmt: skip
    torch.manual_seed(1)
    logits = head(functional.transducer_joint(encoder, decoder, frames, counts + 1, **joint))
    expected = functional.rnnt_loss(logits, targets, frames, counts, **loss)
    torch.testing.assert_close(*((out, torch.autograd.grad(-2 * out, wanted)) for out in (ours, expected)))


def test_a_tanh_joint_is_the_one_written_by_hand(backend, poison):
    _, *transcripts = problem()
    encoder, decoder = randn(4, 5, 9, grad=True), randn(4, 4, 9, grad=True)
    loss = nn.JointRNNTLoss(9, CLASSES, device=DEVICE, activation="tanh", blank=0)
    hidden, wanted = torch.tanh(encoder[:, :, None] + decoder[:, None]), [encoder, decoder, *loss.parameters()]
    torch.testing.assert_close(nn.TransducerJoint(activation="tanh")(encoder, decoder), hidden)
    losses = loss(encoder, decoder, *transcripts), functional.rnnt_loss(loss.linear(hidden), *transcripts, blank=0)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, wanted)) for out in losses))


@pytest.mark.kernels
def test_one_call_keeps_neither_the_joint_nor_the_logits():
    loss, states = nn.JointRNNTLoss(16, 16, device=DEVICE), (randn(2, 9, 16), randn(2, 8, 16))
    lengths = torch.tensor([[9, 9], [7, 7]], device=DEVICE)
    with saved_tensors() as saved:
        loss(*states, torch.zeros(2, 7, dtype=torch.long, device=DEVICE), *lengths)
    assert 0 < max(tensor.numel() for tensor in saved) <= 4 * 2 * 9 * 8


def test_equals_torchaudio(backend):
    theirs = pytest.importorskip("torchaudio.functional").rnnt_loss
    logits, targets = randn(4, 4, 4, CLASSES, grad=True), torch.randint(CLASSES - 1, (4, 3), device=DEVICE).int()
    lengths = torch.tensor([FRAMES, [2, 3, 1, 1]], device=DEVICE).int()
    ours = functional.rnnt_loss(logits, targets, *lengths, reduction="none")
    # On a GPU, torchaudio is wrong for a sample of one frame.
    results = ours, theirs(logits.cpu(), targets.cpu(), *lengths.cpu(), reduction="none").to(DEVICE)
    torch.testing.assert_close(*(with_gradient(losses, logits) for losses in results), rtol=1e-5, atol=1e-5)
