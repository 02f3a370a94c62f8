"""Layer norm over the last dimension, with the output in the weight's dtype."""

from apex.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
