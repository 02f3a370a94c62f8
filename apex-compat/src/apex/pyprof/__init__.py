"""Ties each kernel to the call that launched it, in a Chrome trace of torch's profiler.

For modules, bytes and FLOPs, use `torchweld.profile`.
"""

from apex.pyprof import nvtx

__all__ = ["nvtx"]
