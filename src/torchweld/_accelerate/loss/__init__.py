"""Fuses a language model's output layer with its loss, while the model's own loss code runs.

During a call with labels, the output layer returns a stand-in for its logits. The stand-in follows the casts, reshapes,
scales and caps that the model applies, and a cross entropy of it becomes `linear_cross_entropy`. Anything else computes
the real logits and goes on with them, so no result changes.
"""

from torchweld._accelerate.loss.api import KIND, attach, detach, status, would_fuse

__all__ = ["KIND", "attach", "detach", "status", "would_fuse"]
