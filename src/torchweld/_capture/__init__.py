"""Captures a whole training step in a CUDA graph, and notices when the graph no longer matches the function."""

from torchweld._capture.step import CapturedStep

__all__ = ["CapturedStep"]
