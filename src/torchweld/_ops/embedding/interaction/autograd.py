"""The dot interaction's operators and Function."""

from typing import Any

from torch import Tensor

from torchweld._core.library import Function, allocate_like, dtype_of, operator, refuse_double_backward
from torchweld._ops.embedding.interaction.reference import output_width


@operator()
def interaction_forward(features: Tensor, dense: Tensor | None, self_interaction: bool) -> Tensor:
    batch, count, width = features.shape
    return features.new_empty(batch, output_width(count if dense is None else count + 1, width, self_interaction))


@operator()
def interaction_backward(
    grad_out: Tensor, features: Tensor, dense: Tensor | None, self_interaction: bool, adds_copy: bool
) -> tuple[Tensor, Tensor | None]:
    """Without `adds_copy`, the first vector gets only the gradient of its products."""
    return features.new_empty(features.shape), allocate_like(features, dtype_of(dense), features.shape[::2])


class Interaction(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, dense: Tensor | None, self_interaction: bool) -> Tensor:
        ctx.save_for_backward(features, dense)
        ctx.self_interaction = self_interaction
        return interaction_forward(features, dense, self_interaction)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("dot_interaction")
        features, dense = ctx.saved_tensors
        return *interaction_backward(grad_out, features, dense, ctx.self_interaction, True), None
