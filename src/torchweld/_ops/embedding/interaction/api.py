"""The dot interaction: checks, function and module."""

import torch
from torch import Tensor

from torchweld._core.backend import use_dot_kernels
from torchweld._core.checks import check_float, check_operand
from torchweld._core.portable import keyword_only, recorded_as
from torchweld._core.precision import autocast_dtype, cast
from torchweld._ops.embedding.interaction import portable, reference
from torchweld._ops.embedding.interaction.autograd import Interaction


@recorded_as(portable.dot_interaction)
def dot_interaction(features: Tensor, *, dense: Tensor | None = None, self_interaction: bool = False) -> Tensor:
    """DLRM's interaction: the first vector, then the dot product of each pair of vectors.

    The pairs run (1, 0), (2, 0), (2, 1) and so on. Zeros pad each row of the result to a multiple of 8.

    Args:
        features: `[batch, count, width]`.
        dense: A `[batch, width]` vector to put before the features, which saves concatenating them.
        self_interaction: Include each vector's product with itself: (0, 0), (1, 0), (1, 1) and so on.
    """
    check_float("features", features)
    if features.dim() != 3 or 0 in features.shape[1:]:
        raise ValueError(f"features must be [batch, count, width], got shape {tuple(features.shape)}")
    check_operand("dense", dense, features.shape[::2], features)
    dtype = autocast_dtype(features) or torch.promote_types(
        features.dtype, features.dtype if dense is None else dense.dtype
    )
    features = cast(features, dtype)
    run = Interaction.apply if use_dot_kernels(features, "the dot interaction") else reference.dot_interaction
    return run(features, cast(dense, dtype), self_interaction)


class DotInteraction(torch.nn.Module):
    """`dot_interaction` as a module, with that function's `self_interaction`."""

    def __init__(self, *, self_interaction: bool = False) -> None:
        super().__init__()
        self.self_interaction = self_interaction

    def out_features(self, count: int, width: int) -> int:
        """The output's width for `count` vectors of `width` features. `count` includes the dense vector."""
        return reference.output_width(count, width, self.self_interaction)

    @keyword_only("dense")
    def forward(self, features: Tensor, dense: Tensor | None = None) -> Tensor:
        return dot_interaction(features, dense=dense, self_interaction=self.self_interaction)
