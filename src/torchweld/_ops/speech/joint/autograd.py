"""The joint's operators and Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator()
def joint_forward(
    encoder: Tensor,
    decoder: Tensor,
    frames: Tensor,
    columns: Tensor,
    cells: Tensor | None,
    seed: Tensor | None,
    activation: str,
    p: float,
    padding: float,
) -> Tensor:
    rows = (*encoder.shape[:2], decoder.shape[1]) if cells is None else cells.shape
    return encoder.new_empty(*rows, encoder.shape[2])


@operator()
def joint_backward(
    grad_out: Tensor,
    encoder: Tensor,
    decoder: Tensor,
    frames: Tensor,
    columns: Tensor,
    seed: Tensor | None,
    activation: str,
    p: float,
) -> tuple[Tensor, Tensor]:
    return encoder.new_empty(size=encoder.shape), decoder.new_empty(size=decoder.shape)


class Joint(Function):
    """It keeps the two small inputs alone, and backward works out the activation and the mask again."""

    @staticmethod
    def forward(
        ctx: Any,
        encoder: Tensor,
        decoder: Tensor,
        frames: Tensor,
        columns: Tensor,
        cells: Tensor | None,
        seed: Tensor | None,
        activation: str,
        p: float,
        padding: float,
    ) -> Tensor:
        ctx.save_for_backward(encoder, decoder, frames, columns, seed)
        ctx.options = activation, p
        return joint_forward(encoder, decoder, frames, columns, cells, seed, activation, p, padding)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("transducer joint")
        return *joint_backward(grad_out, *ctx.saved_tensors, *ctx.options), None, None, None, None, None, None, None
