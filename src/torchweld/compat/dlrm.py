"""The four extension modules of NVIDIA's DLRM, on torchweld's kernels."""

from torchweld._core.public_names import publish as _publish
from torchweld.compat._dlrm import install

__all__ = ["install"]
_publish(__name__)
