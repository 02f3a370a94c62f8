"""Ties each kernel to the call that launched it. Record with `torch.profiler`, and export its Chrome trace."""

from apex.pyprof import nvtx

__all__ = ["nvtx"]
