"""Dense layers."""

from apex.fused_dense.fused_dense import (
    FusedDense,
    FusedDenseGeluDense,
    fused_dense_function,
    fused_dense_gelu_dense_function,
)

__all__ = ["FusedDense", "FusedDenseGeluDense", "fused_dense_function", "fused_dense_gelu_dense_function"]
