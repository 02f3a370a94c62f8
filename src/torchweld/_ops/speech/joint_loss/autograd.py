"""The operators and the Function of `joint_rnnt_loss`."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._ops.speech.joint_loss.reference import Options
from torchweld._ops.speech.rnnt_loss.autograd import allocate_lattices


@operator()
def joint_rnnt_forward(
    encoder: Tensor,
    decoder: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    cells: Tensor | None = None,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    seed: Tensor | None = None,
    activation: str,
    p: float,
    chunk_rows: int,
    blank: int,
) -> tuple[Tensor, Tensor, Tensor]:
    return allocate_lattices(labels, encoder.shape[1])


@operator()
def joint_rnnt_backward(
    encoder: Tensor,
    decoder: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    cells: Tensor | None = None,
    labels: Tensor,
    frames: Tensor,
    counts: Tensor,
    seed: Tensor | None = None,
    activation: str,
    p: float,
    chunk_rows: int,
    blank: int,
    clamp: float,
    fastemit: float,
    scores: Tensor,
    paths: Tensor,
    grad_losses: Tensor,
    wants_states: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    return (
        allocate_like(encoder, encoder.dtype if wants_states else None),
        allocate_like(decoder, decoder.dtype if wants_states else None),
        allocate_like(weight, weight.dtype if wants_weight else None),
        allocate_like(weight, dtype_of(bias) if wants_bias else None, weight.shape[:1]),
    )


class JointLoss(Function):
    @staticmethod
    def forward(
        ctx: Any,
        encoder: Tensor,
        decoder: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cells: Tensor | None,
        labels: Tensor,
        frames: Tensor,
        counts: Tensor,
        seed: Tensor | None,
        options: Options,
    ) -> Tensor:
        losses, scores, paths = joint_rnnt_forward(
            encoder, decoder, weight, bias, cells=cells, labels=labels, frames=frames, counts=counts, seed=seed,
            activation=options.activation, p=options.p, chunk_rows=options.chunk_rows, blank=options.blank,
        )  # fmt: skip
        ctx.save_for_backward(scores, paths, encoder, decoder, weight, bias, cells, labels, frames, counts, seed)
        ctx.options = options
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("joint_rnnt_loss")
        scores, paths, encoder, decoder, weight, bias, cells, labels, frames, counts, seed = ctx.saved_tensors
        options, needs = ctx.options, ctx.needs_input_grad
        grads = joint_rnnt_backward(
            encoder, decoder, weight, bias, cells=cells, labels=labels, frames=frames, counts=counts, seed=seed,
            activation=options.activation, p=options.p, chunk_rows=options.chunk_rows, blank=options.blank,
            clamp=options.clamp, fastemit=options.fastemit, scores=scores, paths=paths, grad_losses=grad_losses,
            wants_states=any(needs[:2]), wants_weight=needs[2], wants_bias=needs[3],
        )  # fmt: skip
        return *grads, None, None, None, None, None, None
