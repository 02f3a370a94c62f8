"""The four extension modules of NVIDIA's DLRM, on torchweld's kernels."""

from torchweld.compat._dlrm import install

__all__ = ["install"]
