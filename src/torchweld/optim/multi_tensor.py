"""Arithmetic on whole lists of tensors, in one launch for each mix of dtypes and with no host sync.

The tensors at one position of the lists have one shape and device, and any floating-point dtypes. The arithmetic is
fp32, rounded once. Nothing here is differentiable. An output may be one of the inputs at its position.
"""

from torchweld.optim._lists import all_finite, axpby, copy_, flatten, norm, norms, scale, unflatten

__all__ = ["all_finite", "axpby", "copy_", "flatten", "norm", "norms", "scale", "unflatten"]
