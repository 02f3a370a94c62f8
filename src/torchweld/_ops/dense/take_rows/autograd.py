"""The operator that takes rows, and its Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, operator, refuse_double_backward


@operator(mutates=("out", "lost"))
def take_rows_into(out: Tensor, source: Tensor, index: Tensor, inverse: Tensor | None, lost: Tensor | None) -> None:
    """With `lost`, it sets that to 1 if a row of the source whose `inverse` is -1 holds a number other than zero."""


def taken(source: Tensor, index: Tensor) -> Tensor:
    out = source.new_empty(size=(index.shape[0], source.shape[1]))
    take_rows_into(out, source, index, None, None)
    return out


class TakeRows(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return taken(source, index)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("packing")
        return taken(grad_out, *ctx.saved_tensors), None, None
